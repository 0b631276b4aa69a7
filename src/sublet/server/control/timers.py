"""What the controller does for a lease by the clock: when it is next due, and extending it."""

from contextlib import suppress
from dataclasses import replace

from sublet.model.errors import Refused
from sublet.model.lease import Lease, State
from sublet.model.units import MINUTE, SECOND
from sublet.server.control.assignments import last_change_ms, send_ms
from sublet.server.control.pool import Pool

_EXTEND_AHEAD_MS = 5 * MINUTE
_LAST_CHANCE_MS = SECOND // 5


def extended_if_due(pool: Pool, lease: Lease) -> Lease:
    """A lease with no stated duration gets the default one again, or as much of it as breaks no promise."""
    due = _extension_ms(pool, lease)
    if due is None or pool.now < due or last_change_ms(lease) <= pool.now:
        return lease
    defaults = pool.rules.defaults_for(lease.request.shape)
    duration_ms = pool.planner.longest(
        lease.id, min(lease.term.duration_ms + defaults.time_ms, defaults.max_time_ms)
    )
    if duration_ms > lease.term.duration_ms:
        with suppress(Refused):
            price = lease.price + pool.planner.resize(lease.id, duration_ms)
            return replace(lease.with_term(replace(lease.term, duration_ms=duration_ms)), price=price)
    return lease


def next_due_ms(pool: Pool, lease: Lease) -> int | None:
    if lease.ending:
        return lease.ending.term_end_ms if lease.state is State.STUCK else None
    if lease.plan is not None and pool.now < lease.plan.start_ms:
        return lease.plan.start_ms if lease.sent else send_ms(lease)
    due = _extension_ms(pool, lease)
    if due is None or due > pool.now:
        return due
    # Room may still come free, so try again when half of the time that is left has passed.
    left_ms = last_change_ms(lease) - pool.now
    return pool.now + left_ms // 2 if left_ms > _LAST_CHANCE_MS else None


def _extension_ms(pool: Pool, lease: Lease) -> int | None:
    if (
        not lease.term.open_ended
        or lease.plan is None
        or lease.plan.cut_ms
        or lease.state in (State.ENDING, State.STUCK)
    ):
        return None
    default_ms = pool.rules.defaults_for(lease.request.shape).time_ms
    return last_change_ms(lease) - min(_EXTEND_AHEAD_MS, default_ms // 2)
