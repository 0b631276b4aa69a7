"""What each of a client's calls does. One that raises has changed nothing."""

from dataclasses import replace

from sublet.model.errors import BadInput, NotFound, Refused, WrongState, quoted
from sublet.model.lease import Lease, State
from sublet.model.times import Moment, parse_exact_time, stamp
from sublet.model.units import format_duration
from sublet.protocol.requests import CommandRequest, ExtendRequest, MoveRequest, PauseRequest
from sublet.server.control import rules
from sublet.server.control.assignments import stop_ms
from sublet.server.control.events import Call, Cancel, CloseInput, Done, Resume, SignalStep, Submit
from sublet.server.control.pool import Pool
from sublet.stack import transitions

# A move needs time to reach the host before the host's own timer starts the booking.
_MOVE_NOTICE_MS = 250
_STEPS_MAX = 256


def perform(pool: Pool, call: Call) -> Done:
    if isinstance(call, Submit):
        return Done(_submit(pool, call).id)
    lease = pool.get(call.lease)
    match call.edit:
        case Cancel():
            lease = _cancel(pool, lease)
        case ExtendRequest() as asked:
            lease = _extend(pool, lease, asked)
        case MoveRequest(at=at):
            lease = _move(pool, lease, parse_exact_time(at))
        case PauseRequest(for_ms=for_ms):
            lease = _pause(pool, lease, for_ms or pool.rules.defaults_for(lease.request.shape).pause_ms)
        case Resume():
            lease = _resume(pool, lease)
        case CommandRequest() as asked:
            lease = _exec(pool, lease, asked)
        case CloseInput(step=step):
            lease = replace(lease, stack=transitions.input_closed(lease.stack, known_step(lease, step)))
        case SignalStep(step=step, number=number):
            lease = replace(lease, stack=transitions.signalled(lease.stack, known_step(lease, step), number))
    if not lease.state.is_final:
        put_with_plan(pool, lease)
    return Done(lease.id, lease.stack[-1].name if isinstance(call.edit, CommandRequest) else None)


def put_with_plan(pool: Pool, lease: Lease) -> None:
    """Later calls of the same round must see the plan that the planner has now."""
    pool.put(replace(lease, plan=pool.planner.plan(lease.id)))


def known_step(lease: Lease, step: str) -> str:
    if lease.step(step) is None:
        raise NotFound(f"There is no step {quoted(step)} in {lease.request}. `sublet show` lists its steps.")
    return step


def _submit(pool: Pool, call: Submit) -> Lease:
    lease = rules.new_lease(pool.rules, pool.hosts, call.request, pool.last_id + 1, call.owner, pool.now)
    try:
        pool.planner.submit(lease.request)
    except Refused as refusal:
        lease = _what_fits(pool, lease, call, refusal)
    pool.last_id = lease.id
    put_with_plan(pool, lease)
    return lease


def _what_fits(pool: Pool, lease: Lease, call: Submit, refusal: Refused) -> Lease:
    """A booking whose start slipped to now may keep the end that it asked for, as `when` offered it."""
    assert call.request.start is not None
    slipped_ms = pool.now - call.request.start.resolve(pool.now)
    term = replace(lease.term, duration_ms=lease.term.duration_ms - slipped_ms)
    if slipped_ms <= 0 or term.duration_ms <= term.grace_ms:
        raise refusal
    note = f"Its start had passed by {format_duration(slipped_ms)}, and there was no room to end later."
    lease = replace(lease.with_term(term), reason=note)
    try:
        pool.planner.submit(lease.request)
    except Refused:
        raise refusal from None
    return lease


def _cancel(pool: Pool, lease: Lease) -> Lease:
    if lease.plan is None or not lease.sent or pool.now < lease.plan.start_ms:
        pool.finish(lease, State.CANCELLED, "Cancelled before it started.")
        return pool.changed[lease.id]
    pool.planner.stop(lease.id)
    return replace(lease.became(State.ENDING), cancelled=True)


def _extend(pool: Pool, lease: Lease, asked: ExtendRequest) -> Lease:
    _require_time_left(pool, lease, "extended")
    old, defaults = lease.term, pool.rules.defaults_for(lease.request.shape)
    if asked.by_ms == "max":
        # If nothing more fits, asking for the least gets the refusal that names the cause.
        duration_ms = max(pool.planner.longest(lease.id, defaults.max_time_ms), old.duration_ms + 1)
    else:
        duration_ms = old.duration_ms + asked.by_ms
    term = replace(old, duration_ms=duration_ms, open_ended=old.open_ended and duration_ms > old.duration_ms)
    if duration_ms <= _used_ms(pool, lease) + (
        term.grace_ms if term.is_booking and lease.plan and lease.plan.start_ms <= pool.now else 0
    ):
        raise BadInput(
            f"That would leave {lease.request} no time. To end it, use `sublet cancel {lease.id}`."
        )
    rules.check_term(term, defaults)
    pool.planner.resize(lease.id, duration_ms)
    return lease.with_term(term)


def _used_ms(pool: Pool, lease: Lease) -> int:
    plan = lease.plan
    if plan is None:
        return 0
    if lease.term.is_booking:
        return max(pool.now - plan.start_ms, 0)
    return lease.term.claimed_ms - plan.left_ms(pool.now) - plan.cut_ms


def _move(pool: Pool, lease: Lease, to: Moment) -> Lease:
    promise = lease.term.start_ms
    if promise is None:
        raise WrongState(f"Only a booking can be moved, and {lease.request} is queued work.")
    if lease.state is not State.PLANNED or promise <= pool.now + _MOVE_NOTICE_MS:
        raise WrongState(f"It is too late to move {lease.request}. Extend it, or cancel it and book again.")
    start = rules.start_of(to, pool.now)
    pool.planner.move(lease.id, start)
    return replace(lease.with_term(replace(lease.term, start_ms=start)), sent=False)


def _pause(pool: Pool, lease: Lease, for_ms: int) -> Lease:
    _require(lease, "paused", State.RUNNING, State.PAUSED)
    _require_time_left(pool, lease, "paused", grace=True)
    rules.check_length(for_ms, pool.rules.defaults_for(lease.request.shape))
    pool.planner.pause(lease.id, pool.now + for_ms)
    return lease


def _resume(pool: Pool, lease: Lease) -> Lease:
    _require(lease, "resumed", State.PAUSED, State.RUNNING)
    assert lease.plan is not None
    if lease.plan.paused_until_ms > pool.now:
        pool.planner.resume(lease.id)
    elif lease.state is State.PAUSED and (resume := lease.plan.next_change(pool.now)):
        cause = pool.planner.why_paused(lease.id, pool.now).reason
        raise Refused(f"There is no room to resume {lease.request}: {cause}. It resumes at {stamp(resume)}.")
    return lease


def _exec(pool: Pool, lease: Lease, asked: CommandRequest) -> Lease:
    _require(lease, "entered", State.RUNNING)
    _require_time_left(pool, lease, "entered", grace=True)
    stack = transitions.added(lease.stack, *rules.command_of(asked))
    if len(stack) > _STEPS_MAX:
        raise Refused(f"A lease has at most {_STEPS_MAX} steps. Wait for some to end.", code="too_many_steps")
    return replace(lease, stack=stack)


def _require(lease: Lease, verb: str, *states: State) -> None:
    if lease.state not in states:
        raise WrongState(
            f"Only a {states[0]} lease can be {verb}, and {lease.request} is {lease.state}. "
            f"`sublet why {lease.id}` says more."
        )


def _require_time_left(pool: Pool, lease: Lease, verb: str, *, grace: bool = False) -> None:
    """With `grace`, an idle booking's last moments count as its end too."""
    if lease.plan is not None:
        last_ms = lease.plan.stop_ms(lease.term.grace_ms) if grace else stop_ms(lease)
        if lease.state is State.ENDING or last_ms <= pool.now:
            raise WrongState(f"It is too late for {lease.request} to be {verb}: it is ending.")
