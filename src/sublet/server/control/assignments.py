"""A lease's plan, as the orders that its host will follow by its own clock."""

from sublet.model.lease import Lease
from sublet.protocol.orders import Assignment, Attempt, Share

# KILL comes this long before the end of a claim, so that the processes are gone when the next lease starts.
_KILL_AHEAD_MS = 50


def assignment(lease: Lease, host: str) -> Assignment:
    plan, term = lease.plan, lease.term
    assert plan is not None
    placed = enumerate(zip(plan.cells, lease.request.shape.parts, strict=True))
    stop = stop_ms(lease)
    is_owed_its_time = not (term.is_booking or lease.cancelled or plan.cut_ms)
    return Assignment(
        Attempt(lease.id, lease.attempt),
        tuple(Share(number, cell.number, part) for number, (cell, part) in placed if cell.host == host),
        plan.hosts,
        lease.stack,
        plan.runs,
        stop,
        kill_ms=plan.end_ms - min(_KILL_AHEAD_MS, (plan.end_ms - stop) // 2),
        owed_ms=term.duration_ms if is_owed_its_time else 0,
        is_booking=term.is_booking,
        limits_memory=lease.limits_memory,
    )


def stop_ms(lease: Lease) -> int:
    """When TERM is due. A booking with nothing to stop is held to its very end."""
    assert lease.plan is not None
    if lease.term.is_booking and not lease.cancelled and not lease.stack:
        return lease.plan.end_ms
    return lease.plan.stop_ms(lease.term.grace_ms)
