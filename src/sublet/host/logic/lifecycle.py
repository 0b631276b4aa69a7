"""How one attempt moves on: by what happens to it, and by the clock."""

from dataclasses import replace

from sublet.host.logic.events import AttemptEvent, Broken, Cleared, Drained, Exited, OverMemory, Ready
from sublet.host.logic.workload import Ending, Task, TaskId, TaskState, Workload
from sublet.model.stack import MAIN, Input
from sublet.model.units import SECOND
from sublet.protocol.orders import Assignment
from sublet.protocol.reports import Cause

# What a command leaves behind gets this long after TERM, at most, so that it can flush its output.
_LEFTOVERS_GRACE_MS = 2 * SECOND
_LATENESS_MADE_UP_MS = 250


def after(event: AttemptEvent, workload: Workload, assignment: Assignment | None, now: int) -> Workload:
    match event:
        case Ready(task=task_id):
            task = workload.task(task_id)
            if task and task.state is TaskState.PREPARING:
                return workload.with_task(replace(task, state=TaskState.READY))
        case Exited():
            return _exited(event, workload, assignment, now)
        case Drained() if workload.ending:
            return replace(workload, killed=True)
        case OverMemory():
            return replace(workload.ended(Ending(Cause.MEMORY, now, now)), killed=True)
        case Broken(error=error):
            return replace(workload.ended(Ending(Cause.ERROR, now, now, error)), killed=True)
        case Cleared():
            return replace(workload, released=True)
    return workload


def _exited(event: Exited, workload: Workload, assignment: Assignment | None, now: int) -> Workload:
    task = workload.task(event.task)
    if task is None or task.state is TaskState.EXITED:
        return workload
    workload = workload.with_task(replace(task, state=TaskState.EXITED, exit_code=event.exit_code))
    parts_left = any(task.state is not TaskState.EXITED for task in workload.main_tasks)
    if event.task.step != MAIN or (parts_left and event.exit_code == 0):
        return workload
    grace_ms = assignment.kill_ms - assignment.stop_ms if assignment else _LEFTOVERS_GRACE_MS
    if not any(task.state is TaskState.LAUNCHED for task in workload.tasks):
        grace_ms = min(grace_ms, _LEFTOVERS_GRACE_MS)
    cause = Cause.MEMORY if event.out_of_memory and event.exit_code != 0 else Cause.EXIT
    return workload.ended(Ending(cause, event.at_ms, now + grace_ms, event.error, event.exit_code))


def with_steps(workload: Workload, assignment: Assignment) -> Workload:
    """With a task for each step that it should run, and none for steps that the controller has dropped."""
    if workload.ending:
        return workload
    known = {task.id: task for task in workload.tasks}
    tasks = []
    for step in assignment.stack:
        for share in workload.shares:
            task_id = TaskId(step.name, share.number)
            if task_id in known or (not step.is_over and (step.is_main or share.number == 0)):
                task = known.get(task_id) or Task(task_id)
                tasks.append(replace(task, input_closed=step.input is Input.CLOSED, signal=step.signal))
    return replace(workload, tasks=tuple(tasks))


def by_the_clock(workload: Workload, assignment: Assignment | None, now: int) -> Workload:
    """Stopped, killed or frozen, if that is due. Starting needs room, so it is decided with the others."""
    if workload.killed:
        return workload
    if assignment is None:
        return replace(workload.ended(Ending(Cause.WITHDRAWN, now, now)), killed=True)
    if now >= stop_ms(workload, assignment):
        cause = Cause.MISSED if workload.started_ms is None else Cause.TIME
        workload = workload.ended(Ending(cause, now, assignment.kill_ms))
    if workload.ending and (now >= kill_ms(workload, assignment) or workload.started_ms is None):
        return replace(workload, killed=True)
    if workload.has_cores and not is_due(assignment, now):
        return workload.frozen(now)
    return workload


def is_due(assignment: Assignment, now: int) -> bool:
    return any(start <= now < end for start, end in assignment.runs)


def wants_cores(workload: Workload, assignment: Assignment, now: int) -> bool:
    if workload.has_cores or workload.killed or not is_due(assignment, now):
        return False
    return workload.is_frozen or all(task.state is TaskState.READY for task in workload.main_tasks)


def launched(workload: Workload) -> Workload:
    if workload.has_cores and not workload.ending:
        for task in workload.tasks:
            if task.state is TaskState.READY:
                workload = workload.with_task(replace(task, state=TaskState.LAUNCHED))
    return workload


def stop_ms(workload: Workload, assignment: Assignment) -> int:
    """When TERM is due. Work that started a little late gets that time back from its grace period."""
    if workload.running_since_ms is None:
        return assignment.stop_ms
    owed_until = workload.running_since_ms + assignment.owed_ms - workload.worked_before_ms
    most_ms = min(_LATENESS_MADE_UP_MS, (assignment.kill_ms - assignment.stop_ms) // 2)
    return max(assignment.stop_ms, min(owed_until, assignment.stop_ms + most_ms))


def kill_ms(workload: Workload, assignment: Assignment) -> int:
    return min(workload.ending.kill_ms, assignment.kill_ms) if workload.ending else assignment.kill_ms
