"""Finding where Sublet may make cgroups, on a unified or a hybrid layout."""

import os
from dataclasses import dataclass
from pathlib import Path

from sublet.model.errors import BadInput
from sublet.model.mounts import mounts

_UNIFIED = ""


@dataclass(frozen=True, slots=True)
class Roots:
    """For each job, the cgroup under which leases get their own. With None, the fallback does that job."""

    tree: Path | None = None
    """Version 2, for freezing and killing."""
    cpuset: Path | None = None
    memory: Path | None = None

    def under(self, name: str) -> "Roots":
        return Roots(*(root and root / name for root in (self.tree, self.cpuset, self.memory)))

    @property
    def folders(self) -> list[Path]:
        return list(dict.fromkeys(filter(None, (self.tree, self.cpuset, self.memory))))


def find_roots(delegated: Path | None = None) -> Roots:
    """Below this process's own cgroups, so that its limits still apply, or below a delegated one."""
    own = _own_cgroups()
    if delegated is not None:
        _enable_controllers(delegated)
    tree = delegated or own.get(_UNIFIED)
    if tree is not None and not _may_use(tree, "cgroup.freeze"):
        tree = None

    def root_for(controller: str, *proofs: str) -> Path | None:
        candidates = (tree, own.get(controller))
        return next(
            (root for root, proof in zip(candidates, proofs, strict=True) if _may_use(root, proof)), None
        )

    return Roots(
        tree,
        root_for("cpuset", "cpuset.cpus", "cpuset.cpus"),
        root_for("memory", "memory.max", "memory.limit_in_bytes"),
    )


def _own_cgroups() -> dict[str, Path]:
    """The folder of this process's cgroup, by controller."""
    try:
        memberships = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return {}
    path_of = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    found: dict[str, Path] = {}
    for mount in mounts():
        for name in {"cgroup": mount.options, "cgroup2": [_UNIFIED]}.get(mount.kind, []):
            if name in path_of and path_of[name].is_relative_to(mount.root):
                found.setdefault(name, mount.place / path_of[name].relative_to(mount.root))
    return found


def _may_use(root: Path | None, proof: str) -> bool:
    """Whether a cgroup can be made there, and has a certain file. Only trying it tells."""
    if root is None or not os.access(root / "cgroup.procs", os.W_OK):
        return False
    probe = root / f"sublet-probe-{os.getpid()}"
    try:
        probe.mkdir(exist_ok=True)
    except OSError:
        return False
    try:
        return (probe / proof).exists()
    finally:
        probe.rmdir()


def _enable_controllers(delegated: Path) -> None:
    try:
        for name in {"cpuset", "memory"} & set((delegated / "cgroup.controllers").read_text().split()):
            (delegated / "cgroup.subtree_control").write_text(f"+{name}")
    except OSError as error:
        raise BadInput(
            f"host.cgroup: cannot manage {delegated}: {error.strerror}. "
            "It must be a version 2 cgroup that you may write to, with no processes of its own."
        ) from None
