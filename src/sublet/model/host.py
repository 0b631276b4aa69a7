"""What a host offers, in the counts that the planner needs."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from sublet.model.shape import GPU, Counters, Labels, Part


class Ratio(NamedTuple):
    """How many shared CPUs one hardware thread may carry."""

    numerator: int = 1
    denominator: int = 1


class CellId(NamedTuple):
    host: str
    number: int


@dataclass(frozen=True, slots=True)
class Cell:
    """Interchangeable cores, with their memory."""

    cores: int
    threads_per_core: int = 1
    memory_bytes: int = 0
    ratio: Ratio = Ratio()  # noqa: RUF009 (a tuple)

    @property
    def cpus(self) -> int:
        return self.cores * self.threads_per_core

    def cores_for(self, cpus: int) -> int:
        return -(-cpus // self.threads_per_core)

    def can_run(self, parts: Collection[Part]) -> bool:
        """The cell rule, `D + ceil(max(W, S/r) / T) ≤ C`, for parts that run at the same instant."""
        dedicated = sum(self.cores_for(part.cpus) for part in parts if part.dedicated)
        shared = [part.cpus for part in parts if not part.dedicated]
        carried = -(-sum(shared) * self.ratio.denominator // self.ratio.numerator)
        return dedicated + self.cores_for(max([carried, *shared])) <= self.cores


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    cells: tuple[Cell, ...]
    counters: Counters = ()
    labels: Labels = ()

    @property
    def cpus(self) -> int:
        return sum(cell.cpus for cell in self.cells)

    @property
    def memory_bytes(self) -> int:
        return sum(cell.memory_bytes for cell in self.cells)

    @property
    def gpus(self) -> int:
        return dict(self.counters).get(GPU, 0)

    def inside(self, booked: Collection[tuple[int, Part]]) -> "Host":
        """What a booking's parts, each with its cell's number, offer to work that is queued inside it."""
        cells, counters = [], Counter[str]()
        for number, cell in enumerate(self.cells):
            parts = [part for where, part in booked if where == number]
            memory = sum(part.memory_bytes for part in parts)
            if own_cores := sum(cell.cores_for(part.cpus) for part in parts if part.dedicated):
                cells.append(Cell(own_cores, cell.threads_per_core, memory))
            else:
                cells.append(Cell(sum(part.cpus for part in parts), 1, memory))
        for _, part in booked:
            counters.update(dict(part.counters))
        return Host(self.name, tuple(cells), tuple(counters.items()), self.labels)
