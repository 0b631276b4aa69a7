"""What the controller does for a lease by the clock: sending it to its host, and extending it."""

from dataclasses import replace

from sublet.model.lease import Lease, State
from sublet.model.units import MINUTE, SECOND
from sublet.server.control.assignments import stop_ms
from sublet.server.control.calls import put_with_plan
from sublet.server.control.pool import Pool
from sublet.stack import transitions

# A booking goes to its host this far ahead, so that neither a commit nor a process start makes it late.
SEND_AHEAD_MS = 10 * SECOND
_EXTEND_AHEAD_MS = 5 * MINUTE
_LAST_CHANCE_MS = SECOND // 5


def dispatched(lease: Lease, now: int) -> Lease:
    """Sent to its host under a new attempt, and marked as starting, when each is due."""
    if lease.plan is None:
        return lease
    start = lease.plan.start_ms
    if not lease.sent and now >= start - SEND_AHEAD_MS:
        lease = replace(lease, sent=True, attempt=lease.attempt + 1)
    if lease.state in (State.QUEUED, State.PLANNED) and now >= start:
        lease = replace(lease.became(State.STARTING), stack=transitions.starting(lease.stack))
    return lease


def extend_if_due(pool: Pool, lease: Lease) -> None:
    """A lease with no stated duration gets the default one again, or as much of it as breaks no promise."""
    due = _extension_ms(pool, lease)
    if due is None or pool.now < due or stop_ms(lease) <= pool.now:
        return
    defaults = pool.rules.defaults_for(lease.request.shape)
    duration_ms = pool.planner.longest(
        lease.id, min(lease.term.duration_ms + defaults.time_ms, defaults.max_time_ms)
    )
    if duration_ms > lease.term.duration_ms:
        pool.planner.resize(lease.id, duration_ms)
        put_with_plan(pool, lease.with_term(replace(lease.term, duration_ms=duration_ms)))


def next_due_ms(pool: Pool, lease: Lease) -> int | None:
    if lease.plan is None or lease.state.is_final:
        return None
    if lease.state is State.PLANNED:
        return lease.plan.start_ms - (0 if lease.sent else SEND_AHEAD_MS)
    due = _extension_ms(pool, lease)
    if due is None or due > pool.now:
        return due
    # Room may still come free, so try again when half of the time that is left has passed.
    left_ms = stop_ms(lease) - pool.now
    return pool.now + left_ms // 2 if left_ms > _LAST_CHANCE_MS else None


def _extension_ms(pool: Pool, lease: Lease) -> int | None:
    if not lease.term.open_ended or lease.plan is None or lease.plan.cut_ms or lease.state is State.ENDING:
        return None
    return stop_ms(lease) - min(_EXTEND_AHEAD_MS, pool.rules.defaults_for(lease.request.shape).time_ms // 2)
