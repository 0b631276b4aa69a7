"""The planner's face: tell it what happened at an instant, and then `advance` to get its decisions."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from sublet.model.errors import Refused
from sublet.model.host import Host
from sublet.model.lease import Request
from sublet.model.plan import Interval, Plan
from sublet.model.policy import Policy
from sublet.model.shape import Shape
from sublet.model.term import Kind, Term
from sublet.model.units import SECOND
from sublet.planner import changes, explain
from sublet.planner.alarms import Alarms
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.fit import fits
from sublet.planner.holds import holds_aside
from sublet.planner.ledger import earliest, take
from sublet.planner.offers import earliest_slots
from sublet.planner.pauses import shorten_pauses
from sublet.planner.queue import Queue
from sublet.planner.timeline import FOREVER

# A lease that outlasts its plan keeps its claims, for this long at a time, until it is released.
_OVERSTAY_MS = SECOND


class Decision(NamedTuple):
    """A lease's new plan. A queued lease's first one means that it starts now."""

    lease: int
    plan: Plan


class Planner:
    """Set the time with `at`, report all that happened at that instant, and then call `advance` once.

    A method that raises has changed nothing.
    """

    def __init__(self, hosts: Iterable[Host], policy: Policy) -> None:
        self._calendar = Calendar(hosts, policy)
        self._entries = self._calendar.entries
        self._queue = Queue(self._calendar)
        self._alarms = Alarms()
        self._overstays: dict[int, int] = {}
        self._disturbed = False
        self._freed = False

    def at(self, now_ms: int) -> None:
        assert now_ms >= self._calendar.now
        self._calendar.now = now_ms

    def advance(self) -> list[Decision]:
        """One planning pass. Returns the plans that changed since the last one."""
        calendar, now = self._calendar, self._calendar.now
        for lease in self._alarms.pop_due(now):
            self._pass_milestone(self._entries[lease])
        if self._freed and calendar.interrupted:
            shorten_pauses(calendar)
        self._queue.run(disturbed=self._disturbed or self._freed, freed=self._freed)
        self._disturbed = self._freed = False
        decisions = []
        for entry in calendar.changed.values():
            plan = entry.plan
            if plan is not None and plan != entry.decided:
                entry.decided = plan
                decisions.append(Decision(entry.id, plan))
                self._alarms.set(entry.id, plan.next_change(now) or now)
        calendar.changed.clear()
        return decisions

    def next_wake_ms(self) -> int | None:
        """When to `advance` if nothing happens before."""
        wake = min(self._alarms.next_ms(), self._queue.next_hold_ms)
        return wake if wake < FOREVER else None

    # Arriving and leaving

    def submit(self, request: Request) -> None:
        """Queue a lease or book it."""
        entry = self._entry_for(request)
        if entry.is_booking:
            changes.book(self._calendar, entry)
            self._disturbed = True
            # A resume that it has pushed later may leave room for another lease to go on.
            self._freed = self._freed or bool(self._calendar.interrupted)
        else:
            self._queue.add(entry)
        self._entries[entry.id] = entry

    def restore(self, request: Request, plan: Plan) -> None:
        """Take back a stored plan. Those that have started come first, as they cannot give way."""
        calendar = self._calendar
        entry = self._entry_for(request)
        on_a_host = all(cell in calendar.ledger for cell in plan.cells)
        if not on_a_host or earliest(entry.demand.at(plan.cells).draws, calendar.now, 1) == FOREVER:
            raise Refused("Its place on the host no longer exists.")
        if plan.start_ms > calendar.now and not fits(entry, plan, calendar.now):
            raise Refused("Its host no longer has room for it.")
        entry.waiting = False
        entry.decided = plan
        self._entries[entry.id] = entry
        calendar.assign(entry, plan)
        self._alarms.set(entry.id, plan.next_change(calendar.now) or calendar.now)
        self._freed = True

    def release(self, lease: int) -> None:
        """The lease is over, and its host holds nothing for it."""
        entry = self._entries[lease]
        if entry.waiting:
            self._queue.remove(entry)
        self._end_overstay(entry)
        self._alarms.set(lease, None)
        self._calendar.remove(entry)
        self._freed = True

    def requeue(self, request: Request) -> None:
        """A lease that was released is to start again from the beginning, from its old place in the queue."""
        entry = self._entries[request.id] = self._entry_for(request)
        self._queue.add_again(entry)
        self._freed = True

    # Changing

    def resize(self, lease: int, duration_ms: int) -> None:
        changes.resize(self._calendar, self._entries[lease], duration_ms)
        self._freed = True

    def move(self, lease: int, start_ms: int) -> None:
        request = self._entries[lease].request
        self.rebook(replace(request, term=replace(request.term, start_ms=start_ms)))

    def rebook(self, request: Request) -> None:
        """Give a booking that has not started another start or another lead."""
        changes.rebook(self._calendar, self._entries[request.id], request)
        self._freed = True

    def pause(self, lease: int, until_ms: int) -> None:
        changes.pause(self._calendar, self._entries[lease], until_ms)
        self._freed = True

    def resume(self, lease: int) -> None:
        self.pause(lease, self._calendar.now)

    def stop(self, lease: int) -> None:
        """End a started lease early. It keeps its claims for its grace period."""
        changes.stop(self._calendar, self._entries[lease])
        self._freed = True

    def correct(self, lease: int, term: Term, worked_ms: int, *, running: bool) -> None:
        """Started work has run for more or less time than was planned, as it does across an outage."""
        entry = self._entries[lease]
        self._end_overstay(entry)
        entry.set_term(term)
        work_ms = max(term.duration_ms - worked_ms, 0) + term.grace_ms
        changes.correct(self._calendar, entry, work_ms, running=running)
        self._freed = True

    # Asking

    def __contains__(self, lease: int) -> bool:
        return lease in self._entries

    def plan(self, lease: int) -> Plan | None:
        entry = self._entries[lease]
        return None if entry.waiting else entry.plan

    def longest(self, lease: int, limit_ms: int) -> int:
        """The longest duration, up to a limit, that `resize` would accept."""
        return changes.longest(self._calendar, self._entries[lease], limit_ms)

    def try_out(self, request: Request) -> None:
        """Raise what `submit` would."""
        entry = self._entry_for(request)
        if entry.is_booking:
            with self._calendar.trial():
                changes.book(self._calendar, entry)

    def when(self, shape: Shape, duration_ms: int, after_ms: int) -> list[Interval]:
        """The earliest slots that a booking would get."""
        entry = self._entry_for(Request(0, shape, Term(Kind.AT, duration_ms, after_ms)))
        return earliest_slots(self._calendar, entry, after_ms)

    def has_estimate(self, lease: int) -> bool:
        return lease in self._calendar.holds or lease in islice(self._queue.waiting, explain.FORECAST_DEPTH)

    def estimates(self) -> dict[int, Plan]:
        """Likely plans for the front of the queue, and for every lease that has a hold."""
        front = islice(self._queue.waiting.values(), explain.FORECAST_DEPTH)
        holds = {lease: entry.planned for lease, entry in self._calendar.holds.items()}
        return holds | explain.estimates(self._calendar, front)

    def ahead_of(self, lease: int) -> int:
        return sum(other < lease for other in self._queue.waiting)

    def why_waiting(self, lease: int) -> explain.Forecast:
        head = next(iter(self._queue.waiting.values()))
        return explain.waiting(self._calendar, self._entries[lease], head)

    def why_paused(self, lease: int, at_ms: int) -> explain.Forecast:
        return explain.paused(self._calendar, self._entries[lease], at_ms)

    def _entry_for(self, request: Request) -> Entry:
        demand = self._calendar.demand(request.shape)
        if not demand.is_possible:
            raise explain.impossible(request.shape, self._calendar.ledger.hosts)
        return Entry(request, demand)

    def _pass_milestone(self, entry: Entry) -> None:
        """A plan has reached a start, a pause, a resume or its end, so the room on hand has changed."""
        now = self._calendar.now
        self._disturbed = True
        change = entry.planned.next_change(now)
        if change is None:
            self._end_overstay(entry)
            change = self._overstays[entry.id] = now + _OVERSTAY_MS
            with holds_aside(self._calendar):
                take(entry.placement.draws, now, change, +1)
        self._alarms.set(entry.id, change)

    def _end_overstay(self, entry: Entry) -> None:
        if entry.id in self._overstays:
            take(entry.placement.draws, self._calendar.now, self._overstays.pop(entry.id), -1)
