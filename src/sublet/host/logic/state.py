"""The agent's state machine. Its instructions are whatever turns the old state into the new one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from sublet.host.logic import cores, events, lifecycle
from sublet.host.logic.cores import Machine
from sublet.host.logic.events import ORDER, Event, Instruction, Tick
from sublet.host.logic.workload import TaskState, Workload
from sublet.protocol.orders import Assignment, Attempt, Desired
from sublet.protocol.reports import Hello, Report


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
            self._workloads[event.attempt] = lifecycle.after(event, workload, now)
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
                instants += assignment.checkpoint[:1] if assignment.checkpoint else ()
        return min((instant for instant in instants if instant > now), default=None)

    def _news(self, now: int) -> Report:
        changed = [each for key, each in self._workloads.items() if each != self._reported.get(key)]
        self._reported, self._reported_revision = dict(self._workloads), self._revision
        return Report(self._machine.host.name, self._revision, tuple(each.progress(now) for each in changed))

    def _reconcile(self, assignments: dict[Attempt, Assignment], now: int) -> None:
        workloads = self._workloads
        for attempt in sorted(assignments.keys() - workloads.keys()):
            new = assignments[attempt]
            workloads[attempt] = Workload(attempt, new.shares, new.hosts, new.limits_memory, new.within)
        for attempt, workload in workloads.items():
            assignment = assignments.get(attempt)
            workloads[attempt] = lifecycle.with_operations(
                lifecycle.by_the_clock(workload, assignment, now), assignment
            )
        for assignment in sorted(assignments.values(), key=lambda each: not each.is_booking):
            if lifecycle.wants_cores(workloads[assignment.attempt], assignment, now):
                self._give_cores(workloads[assignment.attempt], now)
        self._float(self._machine, cores.neighbours(None, workloads.values()))
        landlords = {each.within for each in workloads.values()}
        for booking in list(workloads.values()):
            if booking.attempt.lease in landlords and booking.has_cores:
                self._float(
                    cores.inside(self._machine, booking), cores.neighbours(booking, workloads.values())
                )

    def _float(self, machine: Machine, workloads: list[Workload]) -> None:
        pools = cores.shared_pools(machine, workloads)
        for workload in workloads:
            if workload.has_memory and not workload.killed:
                workload = cores.floated(workload, pools)
            self._workloads[workload.attempt] = lifecycle.cued(cores.with_aside(workload, machine, pools))

    def _give_cores(self, workload: Workload, now: int) -> None:
        booking = cores.landlord(workload, self._workloads.values())
        if workload.within is not None and booking is None:
            return
        machine = self._machine if booking is None else cores.inside(self._machine, booking)
        others = [
            each for each in cores.neighbours(booking, self._workloads.values()) if each is not workload
        ]
        if cores.has_room(machine, workload, others):
            self._workloads[workload.attempt] = replace(
                workload,
                grants=cores.granted(machine, workload, others),
                started_ms=now if workload.started_ms is None else workload.started_ms,
                running_since_ms=now,
            )

    def _instructions(self, assignments: dict[Attempt, Assignment]) -> list[Instruction]:
        instructions: list[Instruction] = []
        for attempt, workload in list(self._workloads.items()):
            old = self._carried_out.get(attempt)
            if workload.released and attempt not in assignments:
                del self._workloads[attempt]
                instructions.append(events.Forget(attempt))
            elif workload != old:
                instructions += _difference(old, workload, assignments.get(attempt))
        self._carried_out = dict(self._workloads)
        return sorted(instructions, key=lambda instruction: ORDER.index(type(instruction)))


def _difference(old: Workload | None, new: Workload, assignment: Assignment | None) -> Iterator[Instruction]:
    """With no `old` the attempt is new, or adopted: a crash may have cut its last instructions short."""
    attempt = new.attempt
    if old is None or new.has_news_since(old):
        yield events.Record(attempt, new)
    if (new.grants, new.aside_cpus) != ((old.grants, old.aside_cpus) if old else ((), "")):
        yield events.Pin(attempt, new.grants, new.aside_cpus)
    if not new.killed:
        yield from _run_difference(old, new)
    elif not new.released and not (old and old.killed):
        yield events.Kill(attempt)
    yield from _task_difference(old, new, assignment)


def _run_difference(old: Workload | None, new: Workload) -> Iterator[Instruction]:
    if old and new.checkpoint and new.checkpoint != old.checkpoint:
        yield events.Signal(new.attempt, new.checkpoint[1])
    if new.stopping and not (old and old.stopping and old.spared == new.spared):
        yield events.Terminate(new.attempt, new.spared)
    if new.is_frozen and not (old and old.is_frozen):
        yield events.Freeze(new.attempt)
    if new.has_cores and (old is None or old.is_frozen):
        yield events.Thaw(new.attempt)


def _task_difference(
    old: Workload | None, new: Workload, assignment: Assignment | None
) -> Iterator[Instruction]:
    before = {task.id: task for task in old.tasks} if old else {}
    for operation, task in zip(assignment.operations if assignment else (), new.tasks, strict=True):
        was = before.pop(task.id, None)
        if was is None and task.result is None:
            yield events.Prepare(new.attempt, replace(operation, steering=task.steering), task.is_resumed)
        if was and was.steering != task.steering and task.result is None:
            yield events.Steer(new.attempt, task.id, task.steering)
        if was and was.state is not task.state is TaskState.RUNNING:
            yield events.Cue(new.attempt, task.id)
    for gone in before:
        yield events.Drop(new.attempt, gone)
