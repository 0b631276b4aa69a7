"""The queue: which waiting leases start now, and which get a hold that later ones may not delay."""

from collections.abc import Iterable, Iterator

from sublet.planner.calendar import Calendar, Entry
from sublet.planner.demand import Demand
from sublet.planner.fit import first_plan, plan_from
from sublet.planner.timeline import FOREVER

# A hold that came due this recently still starts as it was planned, so that those behind it stay put.
_HOLD_SLACK_MS = 100


class Queue:
    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self._depth = calendar.policy.backfill.depth
        self.waiting: dict[int, Entry] = {}
        """In order of arrival."""
        self._arrived: list[Entry] = []
        self.next_hold_ms = FOREVER

    def add(self, entry: Entry) -> None:
        self.waiting[entry.id] = entry
        self._arrived.append(entry)

    def add_again(self, entry: Entry) -> None:
        """A requeued lease gets its old place back. The next pass must be a `disturbed` one."""
        self.waiting[entry.id] = entry
        self.waiting = dict(sorted(self.waiting.items()))

    def remove(self, entry: Entry) -> None:
        """The next pass must be a `disturbed` one."""
        del self.waiting[entry.id]

    def run(self, *, disturbed: bool, freed: bool) -> None:
        """One pass. Unless the calendar was `disturbed`, only new arrivals can have a new answer."""
        calendar = self._calendar
        disturbed = disturbed or self.next_hold_ms <= calendar.now
        candidates = list(self.waiting.values()) if disturbed else self._arrived
        self._arrived = []
        if self._depth is None:
            self._hold_all(candidates, sweep=freed)
        elif candidates:
            if disturbed:
                for entry in list(calendar.holds.values()):
                    calendar.assign(entry, None)
            rest = iter(candidates)
            self._hold_first(rest, self._depth or 1)
            if self._depth:
                self._backfill(rest)
        self.next_hold_ms = FOREVER
        for entry in calendar.holds.values():
            self.next_hold_ms = min(self.next_hold_ms, entry.planned.start_ms)

    def _hold_all(self, candidates: list[Entry], *, sweep: bool) -> None:
        """Conservative: holds persist. A sweep moves each, in turn, as early as the others allow."""
        calendar, now = self._calendar, self._calendar.now
        for entry in candidates:
            hold = entry.plan
            if hold is None:
                continue
            start = hold.start_ms
            if (sweep and start > now) or start < now - _HOLD_SLACK_MS:
                calendar.assign(entry, None)
                calendar.assign(entry, first_plan(calendar, entry, now))
        for entry in candidates:
            if entry.plan is None:
                calendar.assign(entry, first_plan(calendar, entry, now))
            if entry.planned.start_ms <= now:
                self._start(entry)

    def _hold_first(self, candidates: Iterator[Entry], depth: int) -> None:
        """Start leases in order, with a hold for each that must wait, until there are `depth` holds."""
        calendar, now = self._calendar, self._calendar.now
        while len(calendar.holds) < depth and (entry := next(candidates, None)):
            plan = first_plan(calendar, entry, now)
            calendar.assign(entry, plan)
            if plan.runs[0][0] == now:
                self._start(entry)

    def _backfill(self, candidates: Iterable[Entry]) -> None:
        """Start whatever fits around the holds. Room only shrinks, so a failure rules out longer leases."""
        calendar, now = self._calendar, self._calendar.now
        idle = calendar.ledger.idle_units(now)
        too_long: dict[tuple[Demand, bool], int] = {}
        for entry in candidates if idle else ():
            if entry.demand.least_units > idle:
                continue
            alike = (entry.demand, entry.freezes)
            if entry.work_ms >= too_long.get(alike, FOREVER):
                continue
            plan = plan_from(calendar, entry, now)
            if plan is None:
                too_long[alike] = entry.work_ms
            else:
                calendar.assign(entry, plan)
                self._start(entry)
                idle -= entry.demand.least_units

    def _start(self, entry: Entry) -> None:
        del self.waiting[entry.id]
        self._calendar.start(entry)
