"""A lease's plan and stack, as the orders that its host will follow by its own clock."""

from sublet.model.lease import Cause, Lease
from sublet.protocol.orders import Assignment, Attempt, Share
from sublet.server.control.gathering import operations_for
from sublet.server.control.pool import Pool
from sublet.server.control.schedule import checkpoint_of, stop_ms
from sublet.stack.core.engine import Engine

# KILL comes this long before the end of a claim, so that the processes are gone when the next lease starts.
_KILL_AHEAD_MS = 50


def assignment(pool: Pool, lease: Lease, host: str) -> Assignment:
    plan, term, stack = lease.plan, lease.term, lease.stack
    assert plan is not None
    placed = enumerate(zip(lease.cells, lease.request.shape.parts, strict=True))
    stop = stop_ms(lease)
    has_room = lease.has_claims and not (lease.ending and lease.ending.cause is Cause.MOVED)
    is_owed_its_time = not (term.is_fixed or lease.ending or plan.cut_ms)
    # Hosts are told nothing of a maintenance window, which leaves them wholly to the work inside it.
    booking = pool.leases.get(lease.request.within or 0)
    return Assignment(
        Attempt(lease.id, lease.attempt),
        tuple(Share(number, cell, part) for number, (cell, part) in placed if cell.host == host),
        tuple(cell.host for cell in lease.cells),
        tuple(operations_for(pool, lease, host)),
        Engine(stack).spared(),
        plan.runs,
        stop,
        kill_ms=plan.end_ms - min(_KILL_AHEAD_MS, (plan.end_ms - stop) // 2) if has_room else stop,
        owed_ms=term.duration_ms if is_owed_its_time else 0,
        is_booking=term.is_fixed,
        limits_memory=lease.limits_memory,
        owner=lease.request.owner,
        within=None if booking and booking.request.is_maintenance else lease.request.within,
        checkpoint=None if lease.ending else checkpoint_of(lease),
        is_lent=lease.is_lent,
        lender=lease.lodges_in,
    )
