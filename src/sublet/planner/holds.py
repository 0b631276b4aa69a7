"""Holds are estimates. They give way to bookings and to work that has started."""

from collections.abc import Iterator
from contextlib import contextmanager

from sublet.model.plan import Plan
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.fit import fits


def lift_holds(calendar: Calendar) -> dict[Entry, Plan]:
    """Take every hold off the ledger, and return them in queue order."""
    lifted = {entry: entry.planned for _, entry in sorted(calendar.holds.items())}
    for entry in lifted:
        calendar.assign(entry, None)
    return lifted


def put_back(calendar: Calendar, entry: Entry, hold: Plan) -> None:
    """Restore a hold if it still fits. If not, the next pass finds the lease another."""
    if fits(entry, hold, calendar.now):
        calendar.assign(entry, hold)


@contextmanager
def holds_aside(calendar: Calendar) -> Iterator[None]:
    lifted = lift_holds(calendar)
    try:
        yield
    finally:
        for entry, hold in lifted.items():
            put_back(calendar, entry, hold)
