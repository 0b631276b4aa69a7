"""Performing one operation: its hooks, its wait for readiness, its timeout and its cancellation."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from sublet.model.clock import now_ms
from sublet.model.stack import Action, Approach, Exit, Operation, Result, Role, Steering, Values
from sublet.model.units import SECOND, format_duration
from sublet.stack.contract import Ended, Host, Later, Owner, Programs, StepFailed, StepType
from sublet.stack.core.declaration import Catalogue
from sublet.stack.core.values import checked
from sublet.stack.errands import in_own_thread

log = logging.getLogger(__name__)

# Each wait between checks is this share of the time waited so far, so readiness is seen at most that late.
_CHECK_GROWTH = 0.1
_CHECK_DELAY_MAX_S = 10.0
# A hook that goes on after it was cancelled is cancelled again this often.
_INSIST_S = 1.0
_ERROR_MAX = 2000

_Result = TypeVar("_Result")


class Supervised(Programs, Protocol):
    """Programs as their performance sees them."""

    @property
    def owner(self) -> Owner: ...

    async def check_account(self) -> None:
        """Fail unless this host runs leases under the caller's account."""

    def steer(self, steering: Steering) -> None: ...

    def may_have_started_any(self) -> bool: ...

    async def stop(self, *, whole_step: bool, patiently: bool) -> None:
        """End this attempt's programs, or all that the step has ever started."""


class _CalledOff(BaseException):
    """Not an Exception, so that a hook's own handlers let it pass."""


class Performance:
    """It is also the `Run` that hooks are given. Cancelling its task leaves its programs running."""

    def __init__(
        self,
        operation: Operation,
        catalogue: Catalogue,
        host: Host,
        programs: Supervised,
        *,
        stack: str,
        is_resumed: bool = False,
    ) -> None:
        self.operation = operation
        self.name = operation.spec.name
        self.identity = f"{stack}.{operation.id.step}"
        self.action = operation.id.action
        self.attempt = operation.id.attempt
        self.inputs = operation.inputs
        self.outputs = operation.outputs
        self.caller = operation.caller
        self.owner = programs.owner
        self.host = host
        self.programs: Programs = programs
        self.arrival = operation.arrival
        self.is_forced = False
        self.ended: Ended | None = None
        self._catalogue = catalogue
        self._supervised = programs
        self._is_resumed = is_resumed
        self._loop = asyncio.get_running_loop()
        self._steering = operation.steering
        self._steered: asyncio.Event | None = None
        self._step: StepType | None = None
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._left_s: float | None = None
        self._is_held = self._is_cancelling = self._was_interrupted = self._has_timed_out = False

    async def perform(self, cue: Callable[[], Awaitable[object]] | None = None) -> Result:
        """`cue` is awaited once it is prepared, and before it begins."""
        self._task = asyncio.current_task()
        values, error = {}, None
        try:
            values = await self._act(cue)
        except _CalledOff:
            self._was_interrupted = True
        except asyncio.CancelledError:
            if not (self._was_interrupted or self._has_timed_out):
                if self._task is not None and self._task.cancelling():
                    raise
                error = "Something that it waited for was cancelled."
        except (Exception, SystemExit) as failure:
            error = self._worded(failure)
        finally:
            self._set_timer(None)
            self._task = None
        if self._has_timed_out:
            limit = format_duration(self.operation.spec.timeout_ms or 0)
            error = f"It timed out after {limit}. {error or ''}".strip()
        # An error that follows a call to stop is taken for its effect.
        was_called_off = not self._has_timed_out and (
            self._was_interrupted or (self._is_cancelling and bool(error))
        )
        if error or was_called_off:
            await self._supervised.stop(
                whole_step=False, patiently=not (self._has_timed_out or self._was_interrupted)
            )
        elif self.action is Action.DOWN:
            await self._supervised.stop(whole_step=True, patiently=True)
        has_failed = bool(error) or was_called_off
        return Result(
            self.operation.id,
            self._yielded_so_far() if has_failed else values,
            error and error[:_ERROR_MAX],
            was_called_off,
            self._had_begun(),
            self._exit(has_failed),
        )

    async def call_beside(self, hook: str, *more: object) -> Any:
        """Run another hook while this operation goes on. Any failure is raised as StepFailed."""
        try:
            return await self._call(self._catalogue.step_for(self.operation.spec), hook, *more)
        except Exception as failure:
            raise StepFailed(self._worded(failure)[:_ERROR_MAX]) from None

    def _worded(self, failure: BaseException) -> str:
        if isinstance(failure, StepFailed):
            return str(failure)
        log.debug("Step %s failed.", self.name, exc_info=failure)
        return f"{type(failure).__name__}: {failure}".removesuffix(": ").rstrip(".") + "."

    def _yielded_so_far(self) -> Values:
        if self.action is Action.UP and self._step is not None:
            ports = self._step.yields
            with suppress(StepFailed):
                declared = {key: value for key, value in self.outputs.items() if key in ports}
                return checked(declared, ports, whole=False)
        return {}

    def _had_begun(self) -> bool:
        if self._step is None:
            return self._is_resumed
        return not self._step.acts_only_through_programs or self._supervised.may_have_started_any()

    def _exit(self, has_failed: bool) -> Exit | None:
        spec = self.operation.spec
        is_the_work = (
            self.action is Action.UP and spec.role is Role.MAIN and Action.WATCH not in spec.wiring.hooks
        )
        if self.ended and (has_failed or is_the_work or self.action is Action.WATCH):
            return Exit(self.ended.at_ms, self.ended.code)
        if self.action is Action.WATCH or (is_the_work and not has_failed):
            return Exit(now_ms(), None if has_failed else 0)
        return None

    # Steering from outside

    def steer(self, steering: Steering) -> None:
        self._steering = steering
        self.is_forced = steering.is_forced
        self._supervised.steer(steering)
        if self._steered is not None:
            self._steered.set()
        if (
            steering.is_called_off
            and self._task is not None
            and self._step is not None
            and not self._is_cancelling
        ):
            self._is_cancelling = True
            if self.operation.builds and self._step.has("cancel"):
                with suppress(Exception):
                    getattr(self._step, "cancel")(self)  # noqa: B009 (hooks are optional)
            grace_s = self.operation.grace_ms / SECOND
            if self._timer is None or self._timer.when() > self._loop.time() + grace_s:
                self._set_timer(grace_s, self._interrupt)

    def hold(self, is_held: bool) -> None:
        """Time during which its lease is frozen does not count towards its timeout."""
        if is_held == self._is_held or self._is_cancelling or self._has_timed_out:
            return
        self._is_held = is_held
        if is_held and self._timer is not None:
            self._left_s = self._timer.when() - self._loop.time()
        self._set_timer(None if is_held or self._task is None else self._left_s, self._time_out)

    def _time_out(self) -> None:
        self._has_timed_out = True
        self._cancel()

    def _interrupt(self) -> None:
        self._was_interrupted = True
        self._cancel()

    def _cancel(self) -> None:
        assert self._task is not None
        self._task.cancel()
        self._set_timer(_INSIST_S, self._cancel)

    def _set_timer(self, delay_s: float | None, then: Callable[[], None] = lambda: None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None if delay_s is None else self._loop.call_later(max(delay_s, 0), then)

    # For hooks

    async def signal(self) -> Values:
        while self._steering.signal is None:
            if self._steering.is_called_off:
                raise _CalledOff
            await self._next_steering()
        if self._steering.signal.error is not None:
            raise StepFailed(f"It signalled a failure: {self._steering.signal.error}")
        return self._steering.signal.values

    async def unless_called_off(self, waiting: Awaitable[_Result]) -> _Result:
        work = asyncio.ensure_future(waiting)
        try:
            while not work.done():
                if self._steering.is_called_off:
                    raise _CalledOff
                steered = asyncio.ensure_future(self._next_steering())
                try:
                    await asyncio.wait([work, steered], return_when=asyncio.FIRST_COMPLETED)
                finally:
                    steered.cancel()
            return work.result()
        finally:
            work.cancel()

    def _next_steering(self) -> Awaitable[object]:
        if self._steered is None or self._steered.is_set():
            self._steered = asyncio.Event()
        return self._steered.wait()

    # The hooks, in order

    async def _act(self, cue: Callable[[], Awaitable[object]] | None) -> Values:
        operation = self.operation
        if self._steering.is_called_off and not self._is_resumed:
            raise _CalledOff
        step = self._catalogue.step_for(operation.spec)
        if operation.caller.account is not None and operation.builds and not self._is_resumed:
            await self.unless_called_off(self._supervised.check_account())
        if cue is not None:
            if self.action is Action.UP and step.has("prepare") and not self._is_resumed:
                await self.unless_called_off(self._call(step, "prepare"))
            await (cue() if self._is_resumed else self.unless_called_off(cue()))
        self._step = step
        if operation.spec.timeout_ms and self.action is not Action.WATCH:
            self._left_s = operation.spec.timeout_ms / SECOND
            self._set_timer(None if self._is_held else self._left_s, self._time_out)
        self.steer(self._steering)
        values = await self._recovered(step)
        if values is None:
            values = await self._done(step)
        if self.action is Action.UP:
            self.outputs = values
            if step.has("check"):
                self.outputs = values = values | await self._ready(step)
        return checked(values, {Action.UP: step.yields, Action.DOWN: step.down_yields}.get(self.action, {}))

    async def _recovered(self, step: StepType) -> Values | None:
        needs_it = self._is_resumed or self.operation.approach is Approach.RECOVER
        if not (needs_it and step.has("recover")) or self.action is Action.WATCH:
            return None
        returned = await self._call(step, "recover")
        return None if returned is None else _values(returned, "recover")

    async def _done(self, step: StepType) -> Values:
        if self.action is Action.UP and self.operation.approach is Approach.RETRY and step.has("down"):
            # It may well find nothing to take down.
            with suppress(Exception):
                await self._call(step, "down")
            self.ended = None
        if self.action is Action.UP:
            self.outputs = {}
        if not step.has(self.action):
            return {}
        old = self.operation.old_settings
        more = () if old is None else (step.Settings.model_validate(old),)
        return _values(await self._call(step, self.action, *more), self.action)

    async def _ready(self, step: StepType) -> Values:
        began = self._loop.time()
        while True:
            answer = await self._call(step, "check")
            if answer is True or isinstance(answer, dict):
                return {} if answer is True else answer
            grown_s = min((self._loop.time() - began) * _CHECK_GROWTH, _CHECK_DELAY_MAX_S)
            delay_s = answer.seconds if isinstance(answer, Later) else max(step.first_check_s, grown_s)
            with suppress(TimeoutError):
                async with asyncio.timeout(delay_s):
                    while not self._steering.is_called_off:
                        await self._next_steering()
                    raise _CalledOff

    async def _call(self, step: StepType, name: str, *more: object) -> Any:
        hook = getattr(step, name)
        if inspect.iscoroutinefunction(hook):
            return await hook(self, *more)
        return await in_own_thread(lambda: hook(self, *more))


def _values(returned: object, hook: str) -> Values:
    if returned is not None and not isinstance(returned, dict):
        raise StepFailed(f"Its {hook} returned {type(returned).__name__}, and must return a dict or None.")
    return returned or {}
