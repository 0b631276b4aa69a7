"""The agent's state machine. Its instructions are whatever turns the old state into the new one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from sublet.host.logic import cores, lifecycle
from sublet.host.logic.cores import Machine
from sublet.host.logic.events import (
    ORDER,
    CloseInput,
    Event,
    Forget,
    Freeze,
    Instruction,
    Kill,
    Launch,
    Pin,
    Prepare,
    Record,
    Signal,
    Terminate,
    Thaw,
    Tick,
)
from sublet.host.logic.workload import Task, TaskState, Workload
from sublet.protocol.orders import Assignment, Attempt, Desired
from sublet.protocol.reports import Hello, Phase, Report


class HostState:
    """Until it has been given a desired state, it only takes note of what happens."""

    def __init__(self, machine: Machine, boot_id: str, adopted: Iterable[Workload] = ()) -> None:
        self._machine = machine
        self._boot_id = boot_id
        self._workloads = {workload.attempt: workload for workload in adopted}
        self._assignments: dict[Attempt, Assignment] | None = None
        self._carried_out: dict[Attempt, Workload] = {}
        self._reported: dict[Attempt, Workload] = {}
        self._revision = self._reported_revision = 0

    def handle(self, event: Event, now: int) -> list[Instruction]:
        if isinstance(event, Desired):
            if event.revision > self._revision:
                self._revision = event.revision
                self._assignments = {each.attempt: each for each in event.assignments}
        elif not isinstance(event, Tick) and (workload := self._workloads.get(event.attempt)):
            assignment = (self._assignments or {}).get(event.attempt)
            self._workloads[event.attempt] = lifecycle.after(event, workload, assignment, now)
        if self._assignments is None:
            return []
        self._reconcile(self._assignments, now)
        return self._instructions(self._assignments)

    def hello(self, now: int) -> Hello:
        self._reported = {}
        return Hello(self._machine.host, self._boot_id, self._revision, self._news(now).changed)

    def report(self, now: int) -> Report | None:
        """What the controller has not heard yet. Send it once the instructions have been carried out."""
        is_acknowledged = self._reported_revision == self._revision
        report = self._news(now)
        return None if is_acknowledged and not report.changed else report

    def next_wake_ms(self, now: int) -> int | None:
        instants = []
        for attempt, assignment in (self._assignments or {}).items():
            workload = self._workloads[attempt]
            if not workload.killed:
                instants += [lifecycle.stop_ms(workload, assignment), lifecycle.kill_ms(workload, assignment)]
                instants += [instant for run in assignment.runs for instant in run]
        return min((instant for instant in instants if instant > now), default=None)

    def _news(self, now: int) -> Report:
        started = {key: each for key, each in self._workloads.items() if each.phase is not Phase.WAITING}
        changed = [each for key, each in started.items() if each != self._reported.get(key)]
        self._reported, self._reported_revision = started, self._revision
        return Report(self._machine.host.name, self._revision, tuple(each.progress(now) for each in changed))

    def _reconcile(self, assignments: dict[Attempt, Assignment], now: int) -> None:
        workloads = self._workloads
        for attempt, assignment in assignments.items():
            workload = workloads.get(attempt) or Workload(
                attempt, assignment.shares, assignment.limits_memory
            )
            workloads[attempt] = lifecycle.with_steps(workload, assignment)
        for attempt, workload in workloads.items():
            workloads[attempt] = lifecycle.by_the_clock(workload, assignments.get(attempt), now)
        for assignment in sorted(assignments.values(), key=lambda each: not each.is_booking):
            if lifecycle.wants_cores(workloads[assignment.attempt], assignment, now):
                self._give_cores(workloads[assignment.attempt], now)
        pools = cores.shared_pools(self._machine, workloads.values())
        for attempt, workload in workloads.items():
            if workload.has_memory and not workload.killed:
                workloads[attempt] = lifecycle.launched(cores.floated(workload, pools))

    def _give_cores(self, workload: Workload, now: int) -> None:
        others = [other for other in self._workloads.values() if other is not workload]
        if cores.has_room(self._machine, workload, others):
            self._workloads[workload.attempt] = replace(
                workload,
                grants=cores.granted(self._machine, workload, others),
                started_ms=now if workload.started_ms is None else workload.started_ms,
                running_since_ms=now,
            )

    def _instructions(self, assignments: dict[Attempt, Assignment]) -> list[Instruction]:
        instructions: list[Instruction] = []
        for attempt, workload in list(self._workloads.items()):
            old = self._carried_out.get(attempt)
            if workload.released and attempt not in assignments:
                del self._workloads[attempt]
                instructions.append(Forget(attempt))
            elif workload != old:
                instructions += _difference(old, workload, assignments.get(attempt))
        self._carried_out = dict(self._workloads)
        return sorted(instructions, key=lambda instruction: ORDER.index(type(instruction)))


def _difference(old: Workload | None, new: Workload, assignment: Assignment | None) -> Iterator[Instruction]:
    """With no `old` the attempt is new, or adopted: a crash may have cut its last instructions short."""
    attempt = new.attempt
    yield Record(attempt, new)
    if new.killed or assignment is None:
        if not new.released and not (old and old.killed):
            yield Kill(attempt)
        return
    if new.ending and not (old and old.ending):
        yield Terminate(attempt)
    if new.is_frozen and not (old and old.is_frozen):
        yield Freeze(attempt)
    if new.grants and (old is None or (old.grants and old.grants != new.grants)):
        yield Pin(attempt, new.grants)
    if new.has_cores and (old is None or old.is_frozen):
        yield Thaw(attempt)
    for task in new.tasks:
        yield from _task_difference(old, new, task, assignment)


def _task_difference(
    old: Workload | None, new: Workload, task: Task, assignment: Assignment
) -> Iterator[Instruction]:
    before = old.task(task.id) if old else None
    if task.state is TaskState.PREPARING and before is None:
        yield Prepare(new.attempt, task.id)
    if task.input_closed and not (before and before.input_closed):
        yield CloseInput(new.attempt, task.id.step)
    if task.state is TaskState.LAUNCHED and before and before.state is not TaskState.LAUNCHED:
        step = next(step for step in assignment.stack if step.name == task.id.step)
        yield Launch(new.attempt, step, task.id.part, assignment.hosts)
    if task.state is TaskState.LAUNCHED and task.signal and task != before:
        yield Signal(new.attempt, task.id, task.signal)
