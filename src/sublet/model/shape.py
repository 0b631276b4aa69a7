"""What a lease asks for."""

from dataclasses import dataclass

GPU = "gpu"

Counters = tuple[tuple[str, int], ...]
"""Things that a host only counts, by name. GPUs are one of them."""

Labels = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class Part:
    """CPUs, memory and counters on one host. CPUs are hardware threads."""

    cpus: int = 1
    dedicated: bool = False
    memory_bytes: int = 0
    counters: Counters = ()

    @property
    def gpus(self) -> int:
        return dict(self.counters).get(GPU, 0)


@dataclass(frozen=True, slots=True)
class Shape:
    """Parts that start together, each on a host of its own unless `pack` lets them share."""

    parts: tuple[Part, ...]
    pack: bool = False
    host: str | None = None
    labels: Labels = ()
