"""The ledger: what is claimed of every cell and host, over time. It is the only authority on capacity."""

from collections import Counter
from collections.abc import Iterable, Sequence

from sublet.model.host import Cell, CellId, Host
from sublet.model.shape import GPU, Part
from sublet.planner.timeline import FOREVER, Timeline
from sublet.planner.widths import Widths, width_amount

CPUS, MEMORY = "CPUs", "memory"

Resource = Timeline | Widths
Draws = tuple[tuple[Resource, int], ...]
"""Amounts of several resources that are needed at once."""


def free_until(draws: Draws, start: int, limit: int) -> int:
    for resource, amount in draws:
        limit = resource.free_until(amount, start, limit)
    return limit


def earliest(draws: Draws, after: int, duration: int) -> int:
    """The first start at which all the draws fit: each may push it later, until none does."""
    if len(draws) == 1:
        return draws[0][0].earliest(draws[0][1], after, duration)
    while True:
        start = after
        for resource, amount in draws:
            start = resource.earliest(amount, start, duration)
        if start in (after, FOREVER):
            return start
        after = start


def take(draws: Draws, start: int, end: int, sign: int) -> None:
    if start < end:
        for resource, amount in draws:
            resource.take(start, end, sign * amount)


class Placement:
    """A cell for each of some parts, and what the parts claim there."""

    __slots__ = ("cells", "cores", "draws", "kept")

    def __init__(self, cells: tuple[CellId, ...], cores: Draws, kept: Draws) -> None:
        self.cells = cells
        self.cores = cores
        """Given up by a frozen lease."""
        self.kept = kept
        """Memory and counters, which a frozen lease keeps."""
        self.draws = cores + kept

    def __add__(self, other: "Placement") -> "Placement":
        return Placement(
            self.cells + other.cells, _merged(self.cores + other.cores), _merged(self.kept + other.kept)
        )


def _merged(draws: Draws) -> Draws:
    totals: Counter[Resource] = Counter()
    for resource, amount in draws:
        totals[resource] += amount
    return tuple(totals.items())


class _Account:
    """One cell's resources. CPUs are counted in units that make the ratio whole."""

    def __init__(self, cell: Cell, counters: dict[str, Timeline]) -> None:
        self.cell = cell
        self.counters = counters
        self.cpus = Timeline(CPUS, cell.cpus * cell.ratio.numerator)
        self.memory = Timeline(MEMORY, cell.memory_bytes)
        self.widths = Widths(CPUS, cell.cpus) if cell.ratio.numerator > cell.ratio.denominator else None

    def cores(self, part: Part) -> Draws:
        cell = self.cell
        dedicated = cell.cores_for(part.cpus) * cell.threads_per_core if part.dedicated else 0
        shared = 0 if part.dedicated else part.cpus
        total = (self.cpus, dedicated * cell.ratio.numerator + shared * cell.ratio.denominator)
        if self.widths is None:
            return (total,)
        return total, (self.widths, width_amount(dedicated_cpus=dedicated, shared_cpus=shared))

    def kept(self, part: Part) -> Draws:
        wanted = [(self.memory, part.memory_bytes)]
        wanted += [(self.counters.get(name) or _counter(name, 0), count) for name, count in part.counters]
        return tuple((timeline, amount) for timeline, amount in wanted if amount)


def _counter(name: str, count: int) -> Timeline:
    return Timeline("GPUs" if name == GPU else name, count)


class Ledger:
    def __init__(self, hosts: Iterable[Host]) -> None:
        self.hosts: Sequence[Host] = tuple(hosts)
        self._accounts: dict[CellId, _Account] = {}
        for host in self.hosts:
            counters = {name: _counter(name, count) for name, count in host.counters}
            for number, cell in enumerate(host.cells):
                self._accounts[CellId(host.name, number)] = _Account(cell, counters)

    def __contains__(self, cell: CellId) -> bool:
        return cell in self._accounts

    def place(self, part: Part, cell: CellId) -> Placement:
        account = self._accounts[cell]
        return Placement((cell,), account.cores(part), account.kept(part))

    def idle_units(self, instant: int) -> int:
        """Unclaimed CPU in the whole pool: a quick way to pass over leases that are too wide."""
        idle = 0
        for account in self._accounts.values():
            free = account.cpus.free_at(instant)
            if free > 0:
                idle += free
        return idle
