"""The engine: results in, operations out.

It holds no plan of what to do when. A step is looked at whenever it or a neighbour changes, and does
whatever brings it nearer to the goal, so an engine built from stored steps simply carries on.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from heapq import heappop, heappush
from typing import Any

from sublet.model.errors import WrongState
from sublet.model.stack import (
    Action,
    Goal,
    Result,
    Revision,
    Role,
    Signal,
    Spec,
    Stack,
    Stage,
    Status,
    Step,
)
from sublet.stack.core import attempts
from sublet.stack.core.graph import Graph
from sublet.stack.core.reading import describe_errors, is_watched, runs_to_completion


class Condition(StrEnum):
    WORKING = "working"
    UP = "up"
    PAUSED = "paused"
    STUCK = "stuck"
    DOWN = "down"


class Engine:
    """Tell it what happened, call `advance`, commit what changed, and only then perform its operations."""

    def __init__(self, stack: Stack, opens_ms: Callable[[Spec], int] = lambda _: 0) -> None:
        """`opens_ms` is the earliest instant at which a step may come up."""
        self.head = replace(stack, steps=())
        self.steps = {step.id: step for step in stack.steps}
        self.changed: dict[str, Step | None] = {}
        """Steps to be stored, or with None deleted. Whoever stores them clears this."""
        self._opens_ms = opens_ms
        self._timers: list[tuple[int, str]] = []
        self._may_need_calling_off = True
        self._rewire()

    @property
    def stack(self) -> Stack:
        return replace(self.head, steps=tuple(self.steps.values()))

    @property
    def condition(self) -> Condition:
        """As of the last `advance`."""
        if self._working or self._timers:
            return Condition.WORKING
        return Condition.STUCK if self._blocked else Condition(self.head.goal)

    @property
    def may_be_revised(self) -> bool:
        """Whether it is up or stuck, and at rest but for its main step's work."""
        is_at_rest = self.condition is not Condition.WORKING or (not self._blocked and self._is_built())
        return self.head.goal is Goal.UP and self.head.revision is None and is_at_rest

    def named(self, name: str) -> Step | None:
        key = self._graph.id_of(name)
        return None if key is None else self.steps[key]

    def spared(self) -> tuple[str, ...]:
        """Steps that a TERM alone does not take down, or must not yet."""
        return tuple(
            key
            for key, step in self.steps.items()
            if step.stands
            and (
                Action.DOWN in step.spec.wiring.hooks
                or any(self.steps[other].stands for other in self._graph.dependents[key])
            )
        )

    def next_wake_ms(self) -> int | None:
        return self._timers[0][0] if self._timers else None

    # What happens

    def aim(self, goal: Goal) -> None:
        """A stack that is coming down goes on coming down."""
        if self.head.goal not in (goal, Goal.DOWN):
            self.head = replace(self.head, goal=goal)
            for step in list(self.steps.values()) if goal is Goal.DOWN else ():
                self._put(replace(step, failures=0, not_before_ms=0))
            self._rewire()

    def force(self) -> None:
        """Come down whatever fails. A teardown that has failed is tried again, and then passed over."""
        self.aim(Goal.DOWN)
        self.head = replace(self.head, is_forced=True)
        self.recover()

    def hurry(self) -> None:
        """Leave each teardown that is in flight only its grace period."""
        for step in [step for step in self.steps.values() if step.action is Action.DOWN]:
            self._put(replace(step, is_called_off=True))

    def recover(self) -> None:
        for key in list(self._blocked):
            self._put(attempts.unblocked(self.steps[key]))
        self._rewire()

    def add(self, *steps: Step) -> None:
        for step in steps:
            self.steps[step.id] = self.changed[step.id] = step
        self._rewire()

    def amend(self, key: str, **fields: Any) -> None:
        self._put(replace(self.steps[key], **fields))

    def drop(self, keys: list[str]) -> None:
        for key in keys:
            del self.steps[key]
            self.changed[key] = None
        self._rewire()

    def revise(self, revision: Revision) -> None:
        for key, spec in revision.new.items():
            if key not in self.steps:
                # It counts on from the step that it replaces, so that a signal from that one is stale.
                old = self.named(spec.name)
                self.steps[key] = self.changed[key] = Step(key, spec, attempt=old.attempt if old else 0)
        self.head = replace(
            self.head, revision=revision, revisions=self.head.revisions + 1, revision_error=None
        )
        self._rewire()

    def rewind(self) -> None:
        """After a teardown, make ready to come up again from the beginning. Guests are not repeated."""
        for key, step in list(self.steps.items()):
            spec = self._graph.wanted.get(key)
            if spec is None or spec.role is Role.GUEST:
                del self.steps[key]
            else:
                self.steps[key] = Step(
                    key, spec, attempt=step.attempt, input=step.input, terminal=step.terminal
                )
            self.changed[key] = self.steps.get(key)
        self.head = replace(self.head, goal=Goal.UP, is_forced=False, has_been_up=False, revision=None)
        self._rewire()

    def signal(self, name: str, attempt: int, signal: Signal) -> None:
        """The first signal for the attempt that is bringing a step up counts. Any other is refused."""
        step = self.named(name)
        if step is not None and step.up_attempt == attempt and step.signal == signal:
            return
        if step is None or step.action is not Action.UP or step.attempt != attempt or step.signal:
            raise WrongState(f"Attempt {attempt} of step {name} is not waiting for a signal.", code="stale")
        self._put(replace(step, signal=signal))

    def settle(self, result: Result, now: int) -> None:
        """A result that is repeated, or is of an earlier attempt, changes nothing."""
        key, attempt, action = result.id
        step = self.steps.get(key)
        if step is None:
            return
        if action is Action.WATCH:
            if is_watched(step) and attempt == step.up_attempt:
                self._ended(step, result, now)
        elif (attempt, action) == (step.attempt, step.action):
            self._put(self._after(step, result, now))
            self._end_with_main(self.steps[key])

    def _after(self, step: Step, result: Result, now: int) -> Step:
        if result.error is None and not result.was_called_off:
            return attempts.succeeded(step, result)
        if step.action is not Action.DOWN:
            if result.was_called_off:
                return attempts.called_off(step, result)
            return attempts.failed(step, result, now, may_retry=self._is_wanted(step))
        after = attempts.failed(step, result, now, may_retry=True)
        if step.status is Status.PARTIAL or result.was_called_off or (after.blocked and self.head.is_forced):
            return attempts.given_up(step, result)
        return after

    def _ended(self, step: Step, result: Result, now: int) -> None:
        """A step that was up has ended by itself, or because it is being taken down."""
        if result.error is None or not self._is_wanted(step):
            self._put(replace(step, exit=result.exit))
        else:
            self._put(attempts.failed(step, result, now, may_retry=True))
        self._end_with_main(self.steps[step.id])

    def _is_wanted(self, step: Step) -> bool:
        return self.head.goal is not Goal.DOWN and step.id in self._graph.wanted

    def _end_with_main(self, step: Step) -> None:
        is_final = step.blocked is not None or step.status is not Status.PARTIAL
        is_on_trial = self.head.revision is not None and step.id not in self.head.revision.old
        has_ended = step.exit and is_final and not (is_on_trial and step.blocked)
        if step.spec.role is Role.MAIN and has_ended and self._is_wanted(step):
            self.aim(Goal.DOWN)

    # Deciding

    def advance(self, now: int) -> None:
        while True:
            while self._timers and self._timers[0][0] <= now:
                self._unseen[heappop(self._timers)[1]] = None
            self._call_off()
            limit = self.head.conduct.parallel
            while self._unseen or (self._held_back and self._busy < (limit or 0)):
                self._consider(self.steps[(self._unseen or self._held_back).popitem(last=False)[0]], now)
            if not self._turn():
                return

    def _consider(self, step: Step, now: int) -> None:
        action = None if step.action else self._next_action(step)
        if action is None:
            return
        wanted = self._graph.wanted.get(step.id, step.spec)
        due_ms = max(step.not_before_ms, self._opens_ms(wanted) if action is Action.UP else 0)
        is_at_limit = self._busy >= (self.head.conduct.parallel or len(self.steps))
        if action in (Action.PAUSE, Action.RESUME) and action not in step.spec.wiring.hooks:
            self._put(replace(step, status=attempts.STATUS_AFTER[action]))
        elif action is Action.UPDATE and wanted.settings == step.spec.settings and not step.updating_to:
            self._put(replace(step, spec=wanted))
        elif due_ms > now:
            heappush(self._timers, (due_ms, step.id))
        elif is_at_limit and step.spec.role is not Role.GUEST:
            self._held_back[step.id] = None
        else:
            building = action in (Action.UP, Action.UPDATE)
            inputs = self._graph.inputs(step.id, wanted) if building else step.inputs
            if action is Action.DOWN:
                inputs = inputs | self._graph.down_inputs(step.id)
            self._put(attempts.begun(step, action, wanted, inputs))

    def _next_action(self, step: Step) -> Action | None:
        key, graph = step.id, self._graph
        if not self._is_wanted(step):
            may_leave = step.stands and step.blocked is not Action.DOWN and self._may_leave(key)
            return Action.DOWN if may_leave and self._all(key, graph.dependents, _is_absent) else None
        if step.blocked:
            return None
        if self.head.goal is Goal.PAUSED:
            may_pause = step.status is Status.UP and self._all(key, graph.dependents, _is_still)
            return Action.PAUSE if may_pause else None
        if step.status is Status.PAUSED:
            return Action.RESUME if self._all(key, graph.needs, _is_awake) else None
        if step.status is Status.UP and graph.wanted[key] == step.spec and not step.updating_to:
            return None
        if (self._is_halted and step.spec.role is not Role.GUEST) or self._waits_for_twin(key):
            return None
        if not self._all(key, graph.needs, self._is_ready):
            return None
        return Action.UPDATE if step.status is Status.UP else Action.UP

    def _may_leave(self, key: str) -> bool:
        revision = self.head.revision
        if revision is None or self.head.goal is Goal.DOWN:
            return True
        return revision.stage is not Stage.BUILDING or key in revision.old_first

    def _waits_for_twin(self, key: str) -> bool:
        twin = self._graph.twin(key)
        return twin is not None and self.steps[twin].stands and self._may_leave(twin)

    def _is_ready(self, step: Step) -> bool:
        is_current = not self.head.revision or self._graph.wanted[step.id] == step.spec
        return step.status is Status.UP and not step.action and not step.blocked and is_current

    def _all(self, key: str, edges: dict[str, list[str]], condition: Callable[[Step], bool]) -> bool:
        """A neighbour that was found ready is not asked again until the rest are, so this stays linear."""
        unmet = self._unmet.get(key)
        while unmet and condition(self.steps[unmet[-1]]):
            unmet.pop()
        if not unmet:
            unmet = self._unmet[key] = [other for other in edges[key] if not condition(self.steps[other])]
        return not unmet

    @property
    def _is_halted(self) -> bool:
        """To keep going after a failure ahead of the start would be to pause others for nothing."""
        return bool(self._blocked_ahead or (self._blocked and not self.head.conduct.keep_going))

    def _call_off(self) -> None:
        """Stop building what is no longer wanted, or what a failure has made pointless."""
        if not self._may_need_calling_off:
            return
        self._may_need_calling_off = False
        for step in [step for step in self.steps.values() if step.action and not step.is_called_off]:
            if step.action in (Action.UP, Action.UPDATE):
                is_pointless = self._is_halted and step.spec.role is not Role.GUEST
                if is_pointless or not self._is_wanted(step):
                    self._put(replace(step, is_called_off=True))
        if self._is_halted and self.head.goal is not Goal.DOWN:
            self._timers = [timer for timer in self._timers if timer[1] in self._graph.leaving]
            self._timers.sort()

    def _turn(self) -> bool:
        """Move to the next stage of things, if it is time. Returns whether there is more to look at."""
        head, is_quiet = self.head, not (self._working or self._timers)
        has_failed = bool(self._blocked) and (is_quiet or self._is_halted)
        if head.goal is not Goal.UP:
            return False
        if head.revision is not None:
            return self._turn_revision(head.revision, is_quiet=is_quiet, has_failed=has_failed)
        if has_failed and not head.conduct.keep_on_failure:
            self.aim(Goal.DOWN)
            return True
        if not head.has_been_up and not self._blocked and self._is_built():
            self.head = replace(head, has_been_up=True)
        return False

    def _is_built(self) -> bool:
        return not (self._timers or self._busy)

    @property
    def _busy(self) -> int:
        """A main step that runs to completion is the stack's work, and not part of setting it up."""
        return len(self._working) - len(self._main_work)

    def _turn_revision(self, revision: Revision, *, is_quiet: bool, has_failed: bool) -> bool:
        if revision.stage is Stage.BUILDING and has_failed:
            self._revert(revision)
        elif revision.stage is Stage.BUILDING and not self._blocked and self._is_built():
            self.head = replace(self.head, revision=replace(revision, stage=Stage.CLEARING))
            self._rewire()
        elif revision.stage is not Stage.BUILDING and not any(
            self.steps[key].stands for key in self._graph.leaving
        ):
            if not (is_quiet or self._is_built()):
                return False
            # It is never at rest, so this is its one chance to take on its new needs.
            for key in list(self._main_work):
                self.amend(key, spec=self._graph.wanted[key])
            self.head = replace(self.head, revision=None)
            self.drop(list(self._graph.leaving))
        else:
            return False
        return True

    def _revert(self, revision: Revision) -> None:
        """Return to the old definition, reusing whatever of it is intact."""
        error = " ".join(describe_errors([self.steps[key] for key in self._blocked]))
        for step in [self.steps[key] for key in self._blocked]:
            if step.blocked is not Action.UP:
                self._put(attempts.unblocked(step))
        self.head = replace(
            self.head, revision=replace(revision, stage=Stage.REVERTING), revision_error=error
        )
        self._rewire()

    # Bookkeeping

    def _rewire(self) -> None:
        self._graph = Graph(self.steps, self.head.revision)
        self._unseen = OrderedDict.fromkeys(
            reversed(self.steps) if self.head.goal is not Goal.UP else self.steps
        )
        self._held_back: OrderedDict[str, None] = OrderedDict()
        self._timers = []
        self._unmet: dict[str, list[str]] = {}
        self._working: set[str] = set()
        self._main_work: set[str] = set()
        self._blocked: dict[str, None] = {}
        self._blocked_ahead: set[str] = set()
        self._may_need_calling_off = True
        for step in self.steps.values():
            self._index(step)

    def _put(self, step: Step) -> None:
        key, graph = step.id, self._graph
        self.steps[key] = self.changed[key] = step
        self._index(step)
        if step.action is None:
            self._unmet.pop(key, None)
            twin = graph.twin(key)
            for other in (key, *graph.needs[key], *graph.dependents[key], *([twin] if twin else [])):
                self._unseen[other] = None

    def _index(self, step: Step) -> None:
        if step.action and step.spec.role is not Role.GUEST:
            self._working.add(step.id)
        else:
            self._working.discard(step.id)
        if runs_to_completion(step) and not step.is_called_off:
            self._main_work.add(step.id)
        else:
            self._main_work.discard(step.id)
        blocks = self._is_wanted(step) or (step.blocked is Action.DOWN and step.stands)
        if step.blocked and blocks:
            was_halted = self._is_halted
            self._blocked[step.id] = None
            if step.spec.ahead_ms:
                self._blocked_ahead.add(step.id)
            self._may_need_calling_off = self._may_need_calling_off or self._is_halted != was_halted
        else:
            self._blocked.pop(step.id, None)
            self._blocked_ahead.discard(step.id)


def _is_absent(step: Step) -> bool:
    return not step.stands


def _is_still(step: Step) -> bool:
    return step.status is not Status.UP


def _is_awake(step: Step) -> bool:
    return step.status is not Status.PAUSED
