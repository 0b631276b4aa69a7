"""One step's side of things: what beginning an action, and each kind of result, makes of it."""

from dataclasses import replace

from sublet.model.stack import Action, Approach, Result, Role, Spec, Status, Step, Values
from sublet.stack.core.backoff import backoff_ms

# What is in use often refuses to come down once, so teardown is retried even if nothing else is.
_DOWN_RETRIES_MIN = 2

STATUS_AFTER = {
    Action.UP: Status.UP,
    Action.UPDATE: Status.UP,
    Action.RESUME: Status.UP,
    Action.PAUSE: Status.PAUSED,
    Action.DOWN: Status.GONE,
}


def begun(step: Step, action: Action, wanted: Spec, inputs: Values) -> Step:
    attempt = step.attempt + 1
    if action is Action.UP:
        return replace(
            step,
            spec=wanted,
            status=Status.PARTIAL,
            action=action,
            attempt=attempt,
            up_attempt=attempt,
            inputs=inputs,
            outputs=step.outputs if step.stands else {},
            exit=None,
        )
    updating_to = wanted if action is Action.UPDATE else None
    return replace(step, action=action, attempt=attempt, inputs=inputs, updating_to=updating_to)


def settled(step: Step, result: Result, now: int, *, is_wanted: bool, is_forced: bool) -> Step:
    """After the result of the action that it has in flight."""
    if result.error is None and not result.was_called_off:
        return succeeded(step, result)
    if step.action is not Action.DOWN:
        if result.was_called_off:
            return called_off(step, result)
        return failed(step, result, now, may_retry=is_wanted)
    after = failed(step, result, now, may_retry=True)
    if step.status is Status.PARTIAL or result.was_called_off or (after.blocked and is_forced):
        return given_up(step, result)
    return after


def succeeded(step: Step, result: Result) -> Step:
    action = result.id.action
    is_down = action is Action.DOWN
    return replace(
        step,
        spec=step.updating_to or step.spec,
        status=STATUS_AFTER[action],
        action=None,
        approach=Approach.FRESH,
        failures=0,
        is_called_off=False,
        # A step that failed for good goes on saying why, after it has been taken down.
        error=step.error if is_down and step.blocked else None,
        outputs=result.values if action is Action.UP else step.outputs,
        down_outputs=result.values if is_down else {},
        updating_to=None,
        signal=None,
        exit=result.exit or step.exit,
    )


def called_off(step: Step, result: Result) -> Step:
    """Being called off is no failure of its own, but it may have been left half done."""
    if not result.had_begun and step.approach is Approach.FRESH and step.action is Action.UP:
        return replace(_at_rest(step, result), status=Status.NEW)
    return replace(_at_rest(step, result), approach=Approach.RETRY)


def failed(step: Step, result: Result, now: int, *, may_retry: bool) -> Step:
    action = Action.UP if result.id.action is Action.WATCH else result.id.action
    retries = max(step.spec.retries, _DOWN_RETRIES_MIN if action is Action.DOWN else 0)
    step = replace(_at_rest(step, result), failures=step.failures + 1, error=result.error)
    if step.spec.role is Role.EXEC:
        return replace(step, status=Status.UP)
    if action is Action.UP:
        step = replace(step, status=Status.PARTIAL)
    if may_retry and step.failures <= retries:
        return replace(
            step, approach=Approach.RETRY, not_before_ms=now + backoff_ms(step.failures, f"{step.id}{now}")
        )
    return replace(step, blocked=action, failures=0)


def given_up(step: Step, result: Result) -> Step:
    """It would not come down, and is not to hold up the rest.

    One that never came up is expected to find little to undo, so its first error is the one that is kept.
    """
    gone = replace(_at_rest(step, result), status=Status.GONE)
    if step.status is Status.PARTIAL:
        return gone
    return replace(gone, blocked=Action.DOWN, error=result.error or "Its teardown was cut short by force.")


def _at_rest(step: Step, result: Result) -> Step:
    is_own_exit = result.exit is not None and result.id.action in (Action.UP, Action.WATCH)
    return replace(
        step,
        action=None,
        is_called_off=False,
        signal=None,
        # Its teardown needs what it had yielded so far.
        outputs=step.outputs | result.values,
        exit=result.exit if is_own_exit else step.exit,
    )


def unblocked(step: Step) -> Step:
    return replace(step, blocked=None, error=None, failures=0, not_before_ms=0, approach=Approach.RECOVER)
