"""The earliest slots at which a booking would be accepted, found by trying it."""

from sublet.model.plan import Interval
from sublet.model.units import SECOND
from sublet.planner.admission import Admission
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.holds import lift_holds
from sublet.planner.pauses import give_way

OFFERS = 3

# A slot that rests on an eviction is gone once TERM is overdue, so an offer leaves time to take it.
NOTICE_MS = 5 * SECOND

_STARTS_TRIED_MAX = 64


def earliest_slots(calendar: Calendar, entry: Entry, after: int, count: int = OFFERS) -> list[Interval]:
    """Slots that follow one another. The entry must have no plan."""
    slots = []
    with calendar.trial():
        lift_holds(calendar)
        for _ in range(count):
            start = _earliest_start(calendar, entry, after)
            after = start + entry.work_ms
            slots.append((start, after))
    return slots


def _earliest_start(calendar: Calendar, entry: Entry, after: int) -> int:
    start = after
    for _ in range(_STARTS_TRIED_MAX):
        admission = _at(calendar, entry, start)
        with calendar.trial():
            for other in admission.in_the_way():
                give_way(calendar, other, start)
            start, _ = entry.demand.earliest(start, entry.work_ms)
        with calendar.trial():
            if _at(calendar, entry, start).admit():
                return start
        lead_ms = entry.request.ahead_ms
        lead_changes = entry.demand.next_change(max(start - lead_ms, calendar.now)) + lead_ms
        start = min(
            [entry.demand.next_change(start), lead_changes, *(at for at in _cleared(calendar) if at > start)]
        )
    return entry.demand.earliest(after, entry.work_ms)[0]


def _at(calendar: Calendar, entry: Entry, start: int) -> Admission:
    return Admission(calendar, entry, ((start, start + entry.work_ms),), notice_ms=NOTICE_MS)


def _cleared(calendar: Calendar) -> list[int]:
    """The whole second by which each lease could be gone if it were evicted, and each lease's end."""
    instants = []
    for entry in calendar.pausable.values():
        instants.append(entry.planned.end_ms)
        if not entry.freezes:
            gone = calendar.now + NOTICE_MS + entry.request.term.grace_ms
            instants.append((gone // SECOND + 1) * SECOND)
    return instants
