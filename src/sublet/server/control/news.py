"""What a host's reports mean for its leases."""

from dataclasses import replace

from sublet.model.lease import Cause, Ending, Lease
from sublet.model.records import HostRecord
from sublet.model.units import format_duration
from sublet.protocol.orders import Attempt
from sublet.protocol.reports import Hello, Phase, Progress
from sublet.server.control.driving import drive
from sublet.server.control.endings import DRIFT_MAX_MS, begun_ending, may_start_again
from sublet.server.control.pool import Pool
from sublet.stack.core.engine import Engine


def greet(pool: Pool, hello: Hello) -> None:
    """A host lists all that it has been given, so what it leaves out never reached it, or is lost."""
    name = hello.host.name
    has_rebooted = name in pool.records and pool.records[name].boot_id != hello.boot_id
    pool.register(HostRecord(hello.host, hello.boot_id, hello.settings))
    listed = {progress.attempt for progress in hello.attempts}
    # Releases first: the room that they leave may be needed to plan the others again.
    for progress in sorted(hello.attempts, key=lambda each: each.phase is not Phase.RELEASED):
        hear(pool, progress)
    for lease in list(pool.sent[name].values()):
        is_missing = Attempt(lease.id, lease.attempt) not in listed and lease.id not in pool.changed
        drive(pool, _after_outage(pool, lease, is_missing=is_missing, has_rebooted=has_rebooted))
    pool.stale_hosts.add(name)


def _after_outage(pool: Pool, lease: Lease, *, is_missing: bool, has_rebooted: bool) -> Lease:
    assert lease.plan is not None
    if lease.ending:
        return lease
    if is_missing and has_rebooted:
        return replace(lease, ending=Ending(Cause.REBOOT, pool.now, pool.now))
    if is_missing and lease.started_ms is not None:
        return begun_ending(pool, lease, Cause.ERROR, "Its host has no record of it any more.")
    is_late = lease.started_ms is None and pool.now - lease.plan.start_ms > DRIFT_MAX_MS
    return begun_ending(pool, lease, Cause.MISSED) if is_late and not lease.term.is_fixed else lease


def hear(pool: Pool, progress: Progress) -> None:
    lease = pool.leases.get(progress.attempt.lease)
    if lease is None or not lease.sent or lease.attempt != progress.attempt.number:
        return
    if lease.started_ms is None and progress.started_ms is not None:
        lease = _started(pool, lease, progress.started_ms)
    lease = replace(
        lease, grants=progress.grants, notice=progress.notice, is_frozen=progress.phase is Phase.PAUSED
    )
    if progress.cause is not None and lease.ending is None:
        assert lease.plan is not None
        term_end_ms = progress.at_ms if progress.cause is not Cause.MEMORY else lease.plan.end_ms
        ending = Ending(progress.cause, progress.at_ms, term_end_ms, progress.worked_ms, progress.detail)
        lease = replace(lease, ending=ending)
    if progress.phase is Phase.RELEASED:
        lease = replace(lease if may_start_again(lease) else pool.without_claims(lease), is_released=True)
    elif progress.started_ms is not None and not lease.ending and not lease.term.is_fixed:
        lease = _without_drift(pool, lease, progress)

    def settle(engine: Engine) -> None:
        for result in progress.results:
            engine.settle(result, pool.now)

    drive(pool, lease, settle)


def _started(pool: Pool, lease: Lease, started_ms: int) -> Lease:
    promise, reason = lease.term.start_ms, lease.reason
    if promise is not None and started_ms - promise > DRIFT_MAX_MS and reason is None:
        cause = "the server was not running" if pool.up_since_ms > promise else "its host was not ready"
        cause = "a stranger was on its GPUs" if lease.notice else cause
        late = format_duration(started_ms - promise)
        reason = f"Started {late} late, because {cause}, and has what is left of its term."
    return replace(lease, started_ms=started_ms, reason=reason)


def _without_drift(pool: Pool, lease: Lease, progress: Progress) -> Lease:
    """Nothing freezes, thaws or stops while no agent runs. Queued work is still owed its whole duration."""
    plan, term = pool.planner.plan(lease.id), lease.term
    assert plan is not None
    running = progress.phase is Phase.RUNNING
    worked_ms = progress.worked_ms + (max(pool.now - progress.at_ms, 0) if running else 0)
    planned_ms = term.claimed_ms - plan.left_ms(pool.now) - plan.cut_ms
    if abs(worked_ms - planned_ms) <= DRIFT_MAX_MS and plan.end_ms > pool.now:
        return lease
    if term.open_ended:
        defaults = pool.rules.defaults_for(lease.request.shape)
        extended_ms = min(worked_ms + defaults.time_ms, defaults.max_time_ms)
        term = replace(term, duration_ms=max(term.duration_ms, extended_ms))
    pool.planner.correct(lease.id, term, worked_ms, running=running)
    return lease.with_term(term)
