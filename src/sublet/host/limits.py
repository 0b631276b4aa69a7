"""What the cgroups around a process allow it, on this machine or in a copy of another's files."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sublet.host.cgroups import UNIFIED, Roots, own_cgroups
from sublet.host.topology import cpus_in
from sublet.model.cpuset import CpuSet
from sublet.model.files import text_of
from sublet.model.units import SIZE_MAX_BYTES

_AMOUNT = re.compile(r"[0-9]{1,20}")


@dataclass(frozen=True, slots=True)
class Limits:
    """Each is None where there is no limit."""

    cpus: CpuSet | None = None
    nodes: frozenset[int] | None = None
    memory_bytes: int | None = None
    cpu_quota: float | None = None
    """In CPUs."""


def read_limits(sysroot: Path = Path("/"), roots: Roots | None = None) -> Limits:
    """The limits of the cgroups under which leases get their own, or else of this process's."""
    own = own_cgroups(sysroot)

    def chain(controller: str, root: Path | None) -> list[Path]:
        folders = [root] if root else filter(None, (own.get(controller), own.get(UNIFIED)))
        return [each for folder in folders for each in (folder, *folder.parents)]

    roots = roots or Roots()
    cpusets = chain("cpuset", roots.cpuset)
    texts = _texts(chain("memory", roots.memory), "memory.max", "memory.limit_in_bytes")
    sizes = map(int, filter(_AMOUNT.fullmatch, texts))
    return Limits(
        _nearest_set(cpusets, "cpus"),
        _nearest_set(cpusets, "mems"),
        min((each for each in sizes if each < SIZE_MAX_BYTES), default=None),
        min(filter(None, map(_quota, chain("cpu", roots.cpu))), default=None),
    )


def _texts(folders: Iterable[Path], *names: str) -> Iterator[str]:
    return filter(None, (text_of(folder / name) for folder in folders for name in names))


def _nearest_set(folders: list[Path], name: str) -> CpuSet | None:
    names = (f"cpuset.{name}.effective", f"cpuset.effective_{name}", f"cpuset.{name}")
    return next(filter(None, (cpus_in(folder, each) for folder in folders for each in names)), None)


def _quota(folder: Path) -> float | None:
    words = " ".join(_texts([folder], "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")).split()
    is_limited = len(words) == 2 and all(_AMOUNT.fullmatch(each) and int(each) for each in words)
    return int(words[0]) / int(words[1]) if is_limited else None
