"""A lease's plan and stack, as the orders that its host will follow by its own clock."""

from sublet.model.lease import Cause, Lease
from sublet.model.units import SECOND
from sublet.protocol.orders import Assignment, Attempt, Share
from sublet.stack.core.engine import Engine
from sublet.stack.core.reading import operations

# A booking goes to its host this far ahead, so that neither a commit nor a process start makes it late.
SEND_AHEAD_MS = 10 * SECOND

# One with a deadline goes later, since from then on it cannot be planned afresh.
_SEND_DEADLINE_AHEAD_MS = SECOND

# KILL comes this long before the end of a claim, so that the processes are gone when the next lease starts.
_KILL_AHEAD_MS = 50


def assignment(lease: Lease, host: str) -> Assignment:
    plan, term, stack = lease.plan, lease.term, lease.stack
    assert plan is not None
    placed = enumerate(zip(plan.cells, lease.request.shape.parts, strict=True))
    stop = stop_ms(lease)
    has_room = lease.has_claims and not (lease.ending and lease.ending.cause is Cause.MOVED)
    is_owed_its_time = not (term.is_fixed or lease.ending or plan.cut_ms)
    return Assignment(
        Attempt(lease.id, lease.attempt),
        tuple(Share(number, cell, part) for number, (cell, part) in placed if cell.host == host),
        plan.hosts,
        tuple(operation for step in stack.steps for operation in operations(stack, step)),
        Engine(stack).spared(),
        plan.runs,
        stop,
        kill_ms=plan.end_ms - min(_KILL_AHEAD_MS, (plan.end_ms - stop) // 2) if has_room else stop,
        owed_ms=term.duration_ms if is_owed_its_time else 0,
        is_booking=term.is_fixed,
        limits_memory=lease.limits_memory,
        owner=lease.request.owner,
        within=lease.request.within,
        checkpoint=None if lease.ending else checkpoint_of(lease),
    )


def send_ms(lease: Lease) -> int:
    assert lease.plan is not None
    if not lease.term.is_fixed:
        return lease.plan.start_ms - _SEND_DEADLINE_AHEAD_MS
    return lease.plan.start_ms - max(SEND_AHEAD_MS, lease.request.ahead_ms)


def checkpoint_of(lease: Lease) -> tuple[int, int] | None:
    """When its signal is due, and which, if its plan ends in a requeue."""
    request, plan = lease.request, lease.plan
    assert plan is not None
    if request.checkpoint is None or not (plan.cut_ms or request.term.open_ended):
        return None
    return plan.stop_ms(request.notice_ms), request.checkpoint.signal


def last_change_ms(lease: Lease) -> int:
    """When its command is first told to stop. What it does from then on cannot be taken back."""
    checkpoint = checkpoint_of(lease)
    return min(stop_ms(lease), checkpoint[0]) if checkpoint else stop_ms(lease)


def stop_ms(lease: Lease) -> int:
    """When TERM is due. A booking with nothing to stop is held to its very end."""
    plan = lease.plan
    assert plan is not None
    planned = (
        plan.end_ms if lease.term.is_fixed and not lease.stack.steps else plan.stop_ms(lease.term.grace_ms)
    )
    return min(planned, lease.ending.at_ms) if lease.ending else planned
