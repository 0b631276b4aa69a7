"""The choices that a site, or a simulation, makes about planning."""

from dataclasses import dataclass

from sublet.model.errors import BadInput, quoted
from sublet.model.units import SECOND

_DEPTH_MAX = 1_000_000


@dataclass(frozen=True, slots=True)
class Backfill:
    """How many waiting leases get a hold, which later ones may pass only without delaying it."""

    depth: int | None
    """None for all of them. At 0, no lease passes another."""

    def __str__(self) -> str:
        return next((name for name, mode in _NAMED.items() if mode == self), str(self.depth))


OFF, EASY, CONSERVATIVE = Backfill(0), Backfill(1), Backfill(None)
_NAMED = {"off": OFF, "easy": EASY, "conservative": CONSERVATIVE}


def parse_backfill(text: str) -> Backfill:
    word = text.strip().lower()
    if word in _NAMED:
        return _NAMED[word]
    if word.isascii() and word.isdigit() and len(word) < 10 and int(word) <= _DEPTH_MAX:
        return Backfill(int(word))
    raise BadInput(
        f"{quoted(text)} is not a way to backfill. Choose off, easy, conservative or a number of holds."
    )


@dataclass(frozen=True, slots=True)
class Policy:
    backfill: Backfill = EASY
    min_run_ms: int = SECOND
    """The shortest gap in which it is worth starting or thawing work that must be frozen again."""
