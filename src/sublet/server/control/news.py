"""What a host's reports mean for its leases."""

from dataclasses import replace

from sublet.model.lease import Lease, OnPreempt, State
from sublet.model.records import HostRecord
from sublet.model.stack import MAIN, Stack
from sublet.model.times import stamp
from sublet.model.units import SECOND, format_duration, format_size
from sublet.protocol.orders import Attempt
from sublet.protocol.reports import Cause, Hello, Phase, Progress
from sublet.server.control.calls import put_with_plan
from sublet.server.control.pool import Pool
from sublet.stack import transitions

# A host makes up for less than this by itself. More than this is planned again, and told to the owner.
_DRIFT_MAX_MS = 250
_STATES = {Phase.RUNNING: State.RUNNING, Phase.PAUSED: State.PAUSED, Phase.ENDING: State.ENDING}
_REBOOTED = "Its host was rebooted while it ran."


def greet(pool: Pool, hello: Hello) -> None:
    """A host lists all that it has started, so what it leaves out has not started, or is lost."""
    name = hello.host.name
    has_rebooted = name in pool.records and pool.records[name].boot_id != hello.boot_id
    pool.register(HostRecord(hello.host, hello.boot_id))
    listed = {progress.attempt for progress in hello.attempts}
    for lease in list(pool.sent[name].values()):
        if Attempt(lease.id, lease.attempt) not in listed:
            _missing(pool, lease, has_rebooted=has_rebooted)
    # Releases first: the room that they leave may be needed to plan the others again.
    for progress in sorted(hello.attempts, key=lambda each: each.phase is not Phase.RELEASED):
        hear(pool, progress)
    pool.stale_hosts.add(name)


def _missing(pool: Pool, lease: Lease, *, has_rebooted: bool) -> None:
    assert lease.plan is not None
    if lease.cancelled:
        pool.finish(lease, State.CANCELLED, "Cancelled.")
    elif lease.started_ms is not None:
        _interrupted(pool, lease, _REBOOTED if has_rebooted else "Its host has no record of it any more.")
    elif not lease.term.is_booking and pool.now - lease.plan.start_ms > _DRIFT_MAX_MS:
        pool.start_again(lease, lease.reason)


def hear(pool: Pool, progress: Progress) -> None:
    lease = pool.leases.get(progress.attempt.lease)
    if lease is None or not lease.sent or lease.attempt != progress.attempt.number:
        return
    if lease.started_ms is None and progress.started_ms is not None:
        lease = _started(pool, lease, progress.started_ms)
    lease = replace(lease, grants=progress.grants, stack=_steps(lease.stack, progress))
    if progress.phase is Phase.RELEASED:
        _released(pool, lease, progress)
        return
    if lease.state is not State.ENDING:
        lease = lease.became(_STATES[progress.phase])
    if lease.state is not State.ENDING and not lease.term.is_booking:
        lease = _without_drift(pool, lease, progress)
    put_with_plan(pool, lease)


def _started(pool: Pool, lease: Lease, started_ms: int) -> Lease:
    promise, reason = lease.term.start_ms, lease.reason
    if promise is not None and started_ms - promise > _DRIFT_MAX_MS and reason is None:
        cause = "the server was not running" if pool.up_since_ms > promise else "its host was not ready"
        late = format_duration(started_ms - promise)
        reason = f"Started {late} late, because {cause}, and has what is left of its term."
    return replace(lease, started_ms=started_ms, reason=reason)


def _steps(stack: Stack, progress: Progress) -> Stack:
    reported = {step.name: step for step in progress.steps}
    steps = []
    for step in stack:
        if (news := reported.get(step.name)) and news.is_over:
            step = transitions.exited(step, news.exit_code)
        elif news:
            step = transitions.running(step, paused=progress.phase is Phase.PAUSED)
        steps.append(step)
    return tuple(steps)


def _without_drift(pool: Pool, lease: Lease, progress: Progress) -> Lease:
    """Nothing freezes, thaws or stops while no agent runs. Queued work is still owed its whole duration."""
    plan, term = pool.planner.plan(lease.id), lease.term
    assert plan is not None
    running = progress.phase is Phase.RUNNING
    worked_ms = progress.worked_ms + (max(pool.now - progress.at_ms, 0) if running else 0)
    planned_ms = term.claimed_ms - plan.left_ms(pool.now) - plan.cut_ms
    if abs(worked_ms - planned_ms) <= _DRIFT_MAX_MS and plan.end_ms > pool.now:
        return lease
    if term.open_ended:
        defaults = pool.rules.defaults_for(lease.request.shape)
        term = replace(
            term, duration_ms=max(term.duration_ms, min(worked_ms + defaults.time_ms, defaults.max_time_ms))
        )
    pool.planner.correct(lease.id, term, worked_ms, running=running)
    return lease.with_term(term)


def _released(pool: Pool, lease: Lease, progress: Progress) -> None:
    main = lease.step(MAIN)
    lease = replace(lease, exit_code=main.exit_code if main else None)
    if lease.cancelled:
        pool.finish(lease, State.CANCELLED, "Cancelled.")
    elif progress.cause is Cause.EXIT:
        _exited(pool, lease, progress)
    elif progress.cause is Cause.TIME:
        _timed_out(pool, lease, progress)
    elif progress.cause is Cause.MEMORY:
        limit = format_size(lease.request.shape.parts[0].memory_bytes)
        pool.finish(lease, State.FAILED, f"Killed for using more than {limit} of memory. Raise --mem.")
    elif progress.cause is Cause.REBOOT:
        _interrupted(pool, replace(lease, exit_code=None), _REBOOTED)
    elif progress.cause is Cause.MISSED and not lease.term.is_booking and lease.term.duration_ms > SECOND:
        pool.start_again(lease, lease.reason)
    elif progress.cause is Cause.MISSED:
        pool.finish(lease, State.FAILED, "Its time was over before the server and its host could start it.")
    else:
        pool.finish(replace(lease, exit_code=None), State.FAILED, progress.detail or "Its host dropped it.")


def _exited(pool: Pool, lease: Lease, progress: Progress) -> None:
    if lease.exit_code == 0:
        pool.finish(lease, State.DONE, lease.reason, progress.at_ms)
    else:
        reason = progress.detail or f"Its command exited with code {lease.exit_code}."
        pool.finish(lease, State.FAILED, " ".join(filter(None, (lease.reason, reason))), progress.at_ms)


def _timed_out(pool: Pool, lease: Lease, progress: Progress) -> None:
    assert lease.plan is not None
    term = lease.term
    ended_ms = min(pool.now, lease.plan.end_ms) if term.is_booking else pool.now
    was_cut_short = not term.is_booking and progress.worked_ms < term.duration_ms - _DRIFT_MAX_MS
    may_go_on = (
        term.open_ended and term.duration_ms < pool.rules.defaults_for(lease.request.shape).max_time_ms
    )
    prefers_to_restart = may_go_on and not term.is_booking and lease.request.on_preempt is OnPreempt.REQUEUE
    if was_cut_short or prefers_to_restart or lease.plan.cut_ms > term.grace_ms:
        _interrupted(pool, lease, f"Stopped at {stamp(progress.at_ms)} to make room for a booking.")
    elif lease.step(MAIN) is None:
        pool.finish(lease, State.DONE, lease.reason, ended_ms)
    else:
        limit = format_duration(term.duration_ms)
        cause = "could not be extended past" if term.open_ended else "reached its time limit of"
        way_out = "Reserve the time that it needs with -t." if term.open_ended else "Raise -t."
        reason = " ".join(filter(None, (lease.reason, f"Stopped because it {cause} {limit}. {way_out}")))
        pool.finish(lease, State.EXPIRED, reason, ended_ms)


def _interrupted(pool: Pool, lease: Lease, cause: str) -> None:
    assert lease.plan is not None
    has_time = not lease.term.is_booking or lease.plan.stop_ms(lease.term.grace_ms) > pool.now
    if lease.request.on_preempt is OnPreempt.REQUEUE and has_time:
        pool.start_again(lease, f"{cause} It was requeued, to start from the beginning.")
    else:
        pool.finish(replace(lease, exit_code=None), State.FAILED, cause)
