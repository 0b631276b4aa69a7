"""What a host knows of one attempt. The journal keeps it, so a restarted agent knows the same."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from sublet.model.lease import Grant
from sublet.model.stack import MAIN
from sublet.protocol.orders import Attempt, Share
from sublet.protocol.reports import Cause, Phase, Progress, StepProgress


class TaskId(NamedTuple):
    """One step on one part, which is one supervised process."""

    step: str
    part: int

    def __str__(self) -> str:
        return f"{self.step}.{self.part}"


class TaskState(StrEnum):
    PREPARING = "preparing"
    READY = "ready"
    LAUNCHED = "launched"
    EXITED = "exited"


@dataclass(frozen=True, slots=True)
class Task:
    id: TaskId
    state: TaskState = TaskState.PREPARING
    exit_code: int | None = None
    input_closed: bool = False
    signal: int | None = None


@dataclass(frozen=True, slots=True)
class Ending:
    cause: Cause
    at_ms: int
    kill_ms: int
    detail: str | None = None
    exit_code: int | None = None
    """Of the part whose failure ended the attempt."""


@dataclass(frozen=True, slots=True)
class Workload:
    attempt: Attempt
    shares: tuple[Share, ...]
    limits_memory: bool = False
    tasks: tuple[Task, ...] = ()
    grants: tuple[Grant, ...] = ()
    started_ms: int | None = None
    running_since_ms: int | None = None
    """None while it is frozen, and before it starts."""
    worked_before_ms: int = 0
    ending: Ending | None = None
    killed: bool = False
    released: bool = False

    @property
    def has_cores(self) -> bool:
        return self.running_since_ms is not None and not self.released

    @property
    def has_memory(self) -> bool:
        return self.started_ms is not None and not self.released

    @property
    def is_frozen(self) -> bool:
        return self.has_memory and self.running_since_ms is None

    @property
    def phase(self) -> Phase:
        if self.released:
            return Phase.RELEASED
        if self.ending:
            return Phase.ENDING
        if self.started_ms is None:
            return Phase.WAITING
        return Phase.PAUSED if self.is_frozen else Phase.RUNNING

    @property
    def main_tasks(self) -> list[Task]:
        return [task for task in self.tasks if task.id.step == MAIN]

    def worked_ms(self, now: int) -> int:
        since = self.running_since_ms
        return self.worked_before_ms + (0 if since is None else max(now - since, 0))

    def frozen(self, now: int) -> "Workload":
        return replace(self, running_since_ms=None, worked_before_ms=self.worked_ms(now))

    def ended(self, ending: Ending) -> "Workload":
        """Only the first cause counts."""
        return self if self.ending else replace(self, ending=ending)

    def with_task(self, task: Task) -> "Workload":
        return replace(self, tasks=tuple(task if old.id == task.id else old for old in self.tasks))

    def task(self, task: TaskId) -> Task | None:
        return next((each for each in self.tasks if each.id == task), None)

    def progress(self, now: int) -> Progress:
        ending = self.ending
        at_ms = ending.at_ms if ending else now
        names = dict.fromkeys(task.id.step for task in self.tasks)
        return Progress(
            self.attempt,
            self.phase,
            at_ms,
            self.started_ms,
            self.worked_ms(at_ms),
            self.grants,
            tuple(filter(None, map(self._step_progress, names))),
            ending.cause if ending else None,
            ending.detail if ending else None,
        )

    def _step_progress(self, name: str) -> StepProgress | None:
        tasks = [task for task in self.tasks if task.id.step == name]
        if not any(task.state in (TaskState.LAUNCHED, TaskState.EXITED) for task in tasks):
            return None
        if any(task.state is TaskState.LAUNCHED for task in tasks):
            return StepProgress(name)
        if name == MAIN and self.ending and self.ending.exit_code:
            return StepProgress(name, True, self.ending.exit_code)
        return StepProgress(name, True, next((task.exit_code for task in tasks if task.exit_code != 0), 0))
