"""Recurring bookings. Each occurrence is a lease, and an endless series has a record that makes more."""

from dataclasses import replace
from itertools import islice, pairwise

from sublet.model.errors import BadInput, Refused, SubletError
from sublet.model.lease import Lease, State
from sublet.model.records import Series
from sublet.model.recurrence import Recurrence
from sublet.model.units import DAY
from sublet.protocol.requests import LeaseRequest
from sublet.server.control.life.driving import drive
from sublet.server.control.life.guards import require_allowance
from sublet.server.control.memory.pool import HELD_AHEAD_MS, Pool

OCCURRENCES_MAX = 2000


def drafted(first: Lease, asked: LeaseRequest) -> tuple[list[Lease], Series | None]:
    """The leases to book now, with ids from the first's on, and the record if more are to follow."""
    assert asked.every is not None
    assert first.term.start_ms is not None
    recurrence = Recurrence.of(asked.every, asked.zone, first.term.start_ms)
    template, leases = replace(first, series=first.id, every=recurrence.rule), list[Lease]()
    is_endless = recurrence.is_endless
    for start_ms, rest in islice(recurrence.starts(), OCCURRENCES_MAX + 1):
        if is_endless and leases and start_ms > first.term.start_ms + HELD_AHEAD_MS:
            return leases, Series(template, rest, start_ms)
        leases.append(_occurrence(template, first.id + len(leases), start_ms, first.request.arrival_ms))
    if not leases:
        raise BadInput("That rule has no occurrence from the start on.", field=["every"])
    if len(leases) > OCCURRENCES_MAX:
        within = f" in {HELD_AHEAD_MS // DAY} days" if is_endless else ""
        raise BadInput(f"A series has at most {OCCURRENCES_MAX:,} occurrences{within}.", field=["every"])
    return leases, None


def _occurrence(template: Lease, lease: int, start_ms: int, now: int) -> Lease:
    term = replace(template.term, start_ms=start_ms)
    return replace(template, request=replace(template.request, id=lease, term=term, arrival_ms=now))


def begin(pool: Pool, first: Lease, asked: LeaseRequest) -> None:
    leases, record = drafted(first, asked)
    require_allowance(pool, first.request.owner, len(leases))
    try:
        prices = pool.planner.submit_all([lease.request for lease in leases])
    except Refused as refusal:
        message = f"One occurrence is refused, so none of the {len(leases):,} is booked. {refusal.message}"
        if _overlap(leases):
            message += (
                f" Its occurrences, which would be leases {first.id} to {leases[-1].id}, overlap. "
                "Give a shorter -t, or a rule with more time between them."
            )
        raise Refused(message, code=refusal.code, alternatives=refusal.alternatives_ms) from None
    pool.last_id = leases[-1].id
    for lease, price in zip(leases, prices, strict=True):
        drive(pool, replace(lease, price=price))
    if record:
        pool.put_series(first.id, record)


def _overlap(leases: list[Lease]) -> bool:
    starts = [lease.term.start_ms or 0 for lease in leases]
    return any(later - earlier < leases[0].term.duration_ms for earlier, later in pairwise(starts))


def hold_more(pool: Pool, series: int) -> None:
    """Book what has come within reach. An occurrence with no room fails, and the others tell of that."""
    record = pool.series[series]
    missed = [start_ms for start_ms in record.missed if start_ms > pool.now]
    try:
        for start_ms, rest in record.rest.starts():
            if start_ms > pool.now + HELD_AHEAD_MS:
                pool.put_series(series, Series(record.template, rest, start_ms, tuple(missed)))
                return
            if start_ms >= pool.now and not _book(pool, record.template, start_ms):
                missed.append(start_ms)
    except BadInput as error:
        pool.last_id += 1
        lease = _occurrence(record.template, pool.last_id, record.next_ms, pool.now)
        pool.close(lease, State.FAILED, f"Its series cannot go on. {error.message}", pool.now)
    pool.put_series(series, None)


def _book(pool: Pool, template: Lease, start_ms: int) -> bool:
    pool.last_id += 1
    lease = _occurrence(template, pool.last_id, start_ms, pool.now)
    try:
        price = pool.planner.submit(lease.request)
    except SubletError as refusal:
        pool.close(lease, State.FAILED, refusal.message, pool.now)
        return False
    drive(pool, replace(lease, price=price))
    return True
