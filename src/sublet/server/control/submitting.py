"""Taking a new lease. If that raises, nothing has changed."""

from dataclasses import replace

from sublet.model.errors import Refused
from sublet.model.lease import Lease
from sublet.model.units import format_duration
from sublet.protocol.requests import LeaseRequest
from sublet.server.control import gates, rules, series
from sublet.server.control.driving import drive
from sublet.server.control.pool import Pool


def submit(pool: Pool, asked: LeaseRequest, owner: str) -> int:
    """Returns its id, or that of the first of its series."""
    lease = _drafted(pool, asked, owner)
    if asked.every is not None:
        series.begin(pool, lease, asked)
        return lease.id
    lease = replace(lease, after=gates.still_to_succeed(pool, asked.after))
    if not gates.is_open(pool, lease):
        lease = replace(lease, has_claims=False, price=pool.planner.try_out(lease.request))
    else:
        try:
            lease = replace(lease, price=pool.planner.submit(lease.request))
        except Refused as refusal:
            lease = _what_fits(pool, lease, asked, refusal)
    pool.last_id = lease.id
    drive(pool, lease)
    return lease.id


def try_out(pool: Pool, asked: LeaseRequest, owner: str) -> Lease:
    """Raise what `submit` would, whatever becomes of the leases that it comes after."""
    lease = _drafted(pool, asked, owner)
    leases = [lease] if asked.every is None else series.drafted(lease, asked)[0]
    pool.planner.try_out(*(each.request for each in leases))
    return lease


def _drafted(pool: Pool, asked: LeaseRequest, owner: str) -> Lease:
    lease = rules.new_lease(pool.rules, pool.hosts, asked, pool.last_id + 1, owner, pool.now)
    return lease if asked.within is None else gates.inside(pool, lease, asked)


def _what_fits(pool: Pool, lease: Lease, asked: LeaseRequest, refusal: Refused) -> Lease:
    """A booking whose start slipped to now may keep the end that it asked for, as `when` offered it."""
    slipped_ms = 0 if asked.start is None else pool.now - asked.start.resolve(pool.now)
    term = replace(lease.term, duration_ms=lease.term.duration_ms - slipped_ms)
    if slipped_ms <= 0 or term.duration_ms <= max(term.grace_ms, term.least_ms or 0):
        raise refusal
    note = f"Its start had passed by {format_duration(slipped_ms)}, and there was no room to end later."
    lease = lease.with_term(term)
    try:
        return replace(lease, reason=note, price=pool.planner.submit(lease.request))
    except Refused:
        raise refusal from None
