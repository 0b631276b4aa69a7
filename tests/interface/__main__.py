"""Record the interface as it is now, and say what that breaks."""

from tests.interface import snapshot
from tests.interface.facts import breaks, dumps

old, new = snapshot.recorded() if snapshot.FILE.exists() else {}, snapshot.present()
snapshot.FILE.write_text(dumps(new))
broken = breaks(old, new) if old else []
print(
    *broken,
    f"Recorded {len(new):,} facts. New: {len(new.keys() - old):,}. Breaking: {len(broken)}.",
    sep="\n",
)
