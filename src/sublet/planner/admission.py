"""Admitting a booking: it needs room among the firm claims, and a new plan for all that it displaces."""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice

from sublet.model.plan import Interval, Plan, Runs
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.holds import holds_aside
from sublet.planner.ledger import Placement, free_until
from sublet.planner.pauses import give_way, replanned

# When the cheapest victims cannot all be planned again, this many other sets are tried.
# That is every set of up to seven leases.
_VICTIM_SETS_MAX = 127


def pause_cost(entry: Entry) -> tuple[bool, int, int]:
    """The order in which victims are taken: freezing loses no work, and the newest has least to lose."""
    return not entry.freezes, -entry.planned.start_ms, -entry.id


class Admission:
    """One booking's attempt to get some runs. If `admit` fails, only holds may have been moved."""

    def __init__(
        self, calendar: Calendar, entry: Entry, runs: Runs, *, extends: Plan | None = None, notice_ms: int = 0
    ) -> None:
        """One that `extends` a plan stays in that plan's place, and needs room only after its end."""
        assert entry.plan is None
        self._calendar = calendar
        self._runs = runs
        self._only = extends and entry.demand.at(extends.cells)
        self._notice_ms = notice_ms
        self.entry = entry
        self.start = max(extends.end_ms if extends else runs[0][0], calendar.now)
        self.end = runs[-1][1]
        self.stranded: Entry | None = None
        """The first victim for which no new plan could be found."""

    def admit(self) -> bool:
        if self._take_free_room():
            return True
        with holds_aside(self._calendar):
            if self._take_free_room():
                return True
            return any(self._displace(*choice) for choice in self._choices())

    def in_the_way(self) -> list[Entry]:
        """Pausable work with claims in the booking's time, the cheapest to pause first."""
        now = self._calendar.now
        found = (
            entry
            for entry in self._calendar.pausable.values()
            if entry.planned.end_ms > self.start and not entry.is_stopping(now)
        )
        return sorted(found, key=pause_cost)

    def _fitting(self) -> Iterator[Placement]:
        if self._only is None:
            yield from filter(self._has_lead_room, self.entry.demand.fitting(self.start, self.end))
        elif self._has_room(self._only):
            yield self._only

    @property
    def lead_window(self) -> Interval:
        return max(self.start - self.entry.request.ahead_ms, self._calendar.now), self.start

    def _has_lead_room(self, placement: Placement) -> bool:
        start, end = self.lead_window
        return (
            start == end
            or free_until(self.entry.lead(self._calendar.ledger, placement.cells), start, end) == end
        )

    def _has_room(self, placement: Placement) -> bool:
        return free_until(placement.draws, self.start, self.end) == self.end

    def _take_free_room(self) -> bool:
        placement = next(self._fitting(), None)
        if placement is not None:
            self._calendar.assign(self.entry, Plan(placement.cells, self._runs))
        return placement is not None

    def _choices(self) -> Iterator[tuple[Placement, Sequence[Entry]]]:
        """Places with their victims: each place's cheapest victims first, and then other sets."""
        pausable = self.in_the_way()
        with self._calendar.trial():
            for entry in pausable:
                give_way(self._calendar, entry, self.start)
            nearby = {placement: _sharing(placement, pausable) for placement in self._fitting()}
        cheapest = {placement: self._fewest(placement, entries) for placement, entries in nearby.items()}
        yield from sorted(cheapest.items(), key=lambda pair: _total_cost(pair[1]))
        for placement, entries in nearby.items():
            sets = chain.from_iterable(combinations(entries, size + 1) for size in range(len(entries)))
            for victims in chain(islice(sets, _VICTIM_SETS_MAX - 1), [tuple(entries)]):
                yield placement, victims

    def _fewest(self, placement: Placement, entries: list[Entry]) -> list[Entry]:
        """Take the cheapest until there is room, and then spare each that turns out not to be needed."""
        calendar = self._calendar
        taken: dict[Entry, Plan] = {}
        with calendar.trial():
            for entry in entries:
                if self._has_room(placement):
                    break
                taken[entry] = entry.planned
                give_way(calendar, entry, self.start)
            for entry in reversed(list(taken)):
                calendar.assign(entry, taken[entry])
                if self._has_room(placement):
                    del taken[entry]
                else:
                    give_way(calendar, entry, self.start)
        return list(taken)

    def _displace(self, placement: Placement, victims: Sequence[Entry]) -> bool:
        """Book the place, and plan each victim again at its earliest fit, in queue order."""
        calendar = self._calendar
        plans = {entry: entry.planned for entry in sorted(victims, key=lambda entry: entry.id)}
        with calendar.trial() as trial:
            for entry in plans:
                give_way(calendar, entry, self.start)
            if not self._has_room(placement):
                return False
            calendar.assign(self.entry, Plan(placement.cells, self._runs))
            for entry, old in plans.items():
                calendar.assign(entry, None)
                new = replanned(calendar, entry, old, self.start, notice_ms=self._notice_ms)
                if new is None:
                    self.stranded = self.stranded or entry
                    return False
                calendar.assign(entry, new)
            trial.keep()
        return True


def _sharing(placement: Placement, entries: list[Entry]) -> list[Entry]:
    hosts = {cell.host for cell in placement.cells}
    return [entry for entry in entries if not hosts.isdisjoint(entry.planned.hosts)]


def _total_cost(victims: list[Entry]) -> tuple[int, int]:
    return sum(not entry.freezes for entry in victims), len(victims)
