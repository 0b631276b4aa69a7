"""How much of the pool, or of one host, leases have held and are planned to hold."""

from collections.abc import Callable, Iterator, Sequence

from sublet.model.lease import Lease
from sublet.model.load import Load, Period
from sublet.model.shape import Part
from sublet.model.term import Kind
from sublet.protocol.views.pool import LoadView


def load_view(
    leases: Sequence[Lease], period: Period, host: str | None, amount: Callable[[Part], int], capacity: int
) -> LoadView:
    bookings, queued = Load(period), Load(period)
    for lease in leases:
        load = queued if lease.term.kind is Kind.QUEUED else bookings
        for part, start_ms, end_ms in _runs(lease, host):
            start_ms, end_ms = max(start_ms, period.start_ms), min(end_ms, period.start_ms + period.length_ms)
            if start_ms < end_ms:
                load.add(start_ms, end_ms, amount(part))
    return {"capacity": capacity, "bookings": bookings.means(), "queued": queued.means()}


def _runs(lease: Lease, host: str | None) -> Iterator[tuple[Part, int, int]]:
    """Of its latest attempt. Work inside a booking is part of what that booking holds."""
    request, never_ran = lease.request, lease.state.is_final and lease.started_ms is None
    if lease.plan is None or never_ran or request.within is not None or request.is_maintenance:
        return
    for stay in lease.plan.stays:
        for part, name in zip(request.shape.parts, stay.hosts, strict=False):
            for start_ms, end_ms in stay.runs if host in (None, name) else ():
                yield part, max(start_ms, lease.started_ms or 0), min(end_ms, lease.ended_ms or end_ms)
