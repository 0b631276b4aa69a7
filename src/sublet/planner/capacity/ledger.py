"""The ledger: all claims on every cell, host and quota, over time. It is the only authority on capacity."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from sublet.model.host import Cell, CellId, Host
from sublet.model.policy import EVERYONE, Policy, Scope
from sublet.model.shape import GPU, Labels, Part, Shape
from sublet.planner.capacity.draws import Draws, earliest, merged
from sublet.planner.capacity.timeline import FOREVER, NEVER, Timeline
from sublet.planner.capacity.widths import Widths, width_amount

CPUS, MEMORY = "CPUs", "memory"
WHEN_EMPTY = 2 * NEVER

_CHOICES_REMEMBERED = 4096


class Needs(NamedTuple):
    cores: Draws
    """Given up by a frozen lease."""
    kept: Draws
    """Memory and counters, which a frozen lease keeps."""


class Choice(NamedTuple):
    """One part in one cell."""

    cell: CellId
    host: Host
    cpus: Timeline
    needs: Needs
    draws: Draws
    most: int
    """No more such parts than this could ever share the cell."""


class _Account:
    """One cell's resources. CPUs are counted in units that make the ratio whole."""

    def __init__(self, host: Host, cell: Cell, counters: dict[str, Timeline]) -> None:
        self.host = host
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


def _counter(name: str, count: int) -> Timeline:
    return Timeline("GPUs" if name == GPU else name, count)


def suits(host: Host, name: str | None, labels: Labels) -> bool:
    return name in (None, host.name) and set(labels) <= set(host.labels)


class Ledger:
    def __init__(self, hosts: Iterable[Host], policy: Policy) -> None:
        self.hosts: Sequence[Host] = tuple(hosts)
        self.counters = {name: _counter(name, count) for name, count in policy.counters}
        self._quotas = dict(policy.quotas)
        self._allowances: dict[tuple[Scope, str], Timeline] = {}
        self._choices: dict[tuple[Part, str | None, Labels], list[Choice]] = {}
        self._accounts: dict[CellId, _Account] = {}
        for host in self.hosts:
            counters = {name: _counter(name, count) for name, count in host.counters}
            for number, cell in enumerate(host.cells):
                self._accounts[CellId(host.name, number)] = _Account(host, cell, counters)
        self.cpus = [account.cpus for account in self._accounts.values()]
        self.is_one_cell = len(self.cpus) == 1
        self.total = self.cpus[0] if self.is_one_cell else Timeline(CPUS, sum(e.capacity for e in self.cpus))
        """The CPUs of all cells together, which rule out most instants without a look at any cell."""

    def __contains__(self, cell: CellId) -> bool:
        return cell in self._accounts

    def choice(self, part: Part, cell: CellId) -> Choice:
        account = self._accounts[cell]
        wanted = [(account.memory, part.memory_bytes)]
        wanted += [
            (account.counters.get(name) or _counter(name, 0), count)
            for name, count in part.counters
            if name not in self.counters
        ]
        cores, kept = account.cores(part), tuple((timeline, amount) for timeline, amount in wanted if amount)
        most = min(
            timeline.capacity // amount
            for timeline, amount in [(account.cpus, cores[0][1]), *wanted]
            if amount
        )
        return Choice(cell, account.host, account.cpus, Needs(cores, kept), cores + kept, most)

    def choices(self, part: Part, shape: Shape) -> list[Choice]:
        """The part in each cell that could hold it when empty."""
        key = (part, shape.host, shape.labels)
        if key not in self._choices:
            if len(self._choices) >= _CHOICES_REMEMBERED:
                self._choices.clear()
            cells = (cell for cell, each in self._accounts.items() if suits(each.host, *key[1:]))
            choices = (self.choice(part, cell) for cell in cells)
            self._choices[key] = [each for each in choices if earliest(each.draws, WHEN_EMPTY, 1) < FOREVER]
        return self._choices[key]

    def limited(self, scopes: Iterable[Scope]) -> tuple[Scope, ...]:
        """Those that have a quota."""
        return tuple(each for each in scopes if {each, Scope(each.kind, EVERYONE)} & self._quotas.keys())

    def anywhere(self, shape: Shape, scopes: Iterable[Scope]) -> Needs:
        """What a shape needs wherever it runs: the pool's own counters, and room in quotas."""
        cores: list[tuple[Timeline, int]] = []
        kept = [
            (self.counters[name], count)
            for part in shape.parts
            for name, count in part.counters
            if count and name in self.counters
        ]
        for scope in scopes:
            quota = self._quotas.get(scope) or self._quotas[Scope(scope.kind, EVERYONE)]
            for draws, noun, most, amount in (
                (cores, CPUS, quota.cpus, shape.cpus),
                (cores, "leases", quota.leases, 1),
                (kept, MEMORY, quota.memory_bytes, shape.memory_bytes),
                (kept, "GPUs", quota.gpus, shape.gpus),
            ):
                if most is not None and amount:
                    fresh = Timeline(f"quota of {noun} for {scope.kind} {scope.name}", most)
                    draws.append((self._allowances.setdefault((scope, noun), fresh), amount))
        return Needs(merged(cores), merged(kept))
