"""One attempt's real processes: an enclosure for each part, and a supervisor for each task."""

import asyncio
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from sublet.host.enclosure import Enclosure
from sublet.host.journal import Journal, Page
from sublet.host.logic import events
from sublet.host.logic.events import AttemptEvent, Cleared, Drained, Exited, Launch, OverMemory, Ready
from sublet.host.logic.workload import Ending, TaskId, TaskState, Workload
from sublet.host.processes import descendants, send
from sublet.host.streams import Streams
from sublet.host.supervision import Status, Supervisor
from sublet.model.clock import now_ms
from sublet.model.stack import Input
from sublet.protocol.reports import Cause
from sublet.steps.command import in_lease

_MEMORY_CHECK_S = 0.2
_CLEAR_RETRY_S = (0.001, 0.5)
_SUPERVISOR_PATIENCE_S = 2.0
_REPLACEMENTS_MAX = 10
_SHUTDOWN_CODES = {128 + number for number in (signal.SIGHUP, signal.SIGKILL, signal.SIGTERM)}


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What all of a host's sandboxes share."""

    journal: Journal
    streams: Streams
    bell: Path
    cgroup_prefix: str
    tell: Callable[[AttemptEvent], None]


class Sandbox:
    def __init__(self, page: Page, around: Surroundings) -> None:
        self.page = page
        self._around = around
        self._attempt = page.workload.attempt
        self._loop = asyncio.get_running_loop()
        self._supervisors: dict[TaskId, Supervisor] = {}
        self._launches: dict[TaskId, Launch] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._killed_at: float | None = None
        self._enclosures = {
            share.number: Enclosure(
                page.cgroups.under(f"{around.cgroup_prefix}-{self._attempt}.{share.number}"),
                share.part.memory_bytes if page.workload.limits_memory else None,
                partial(self._descendants, share.number),
            )
            for share in page.workload.shares
        }

    def carry_out(self, instruction: events.Instruction) -> None:
        match instruction:
            case events.Record(workload=workload):
                self._record(workload)
            case events.Prepare(task=task):
                self._prepare(task)
            case events.Launch():
                self._launch(instruction)
            case events.Pin(grants=grants):
                for grant in grants:
                    self._enclosures[grant.part].pin(grant.cpus)
            case events.Freeze():
                self._everywhere(Enclosure.freeze)
            case events.Thaw():
                self._everywhere(Enclosure.thaw)
            case events.Terminate():
                self._everywhere(Enclosure.terminate)
                self._tell_if_drained()
            case events.Signal(task=task, number=number):
                send(_descendants_of([self._supervisors[task]]), number)
            case events.Kill():
                self._kill()

    def _everywhere(self, act: Callable[[Enclosure], None]) -> None:
        for enclosure in self._enclosures.values():
            act(enclosure)

    def _record(self, workload: Workload) -> None:
        self.page = replace(self.page, workload=workload)
        self._around.journal.write(self.page)
        for task, supervisor in list(self._supervisors.items()):
            if supervisor.ended is None and workload.task(task) is None:
                del self._supervisors[task]
                self._launches.pop(task, None)
                shutil.rmtree(self._folder(task), ignore_errors=True)

    def _prepare(self, task: TaskId) -> None:
        """Nothing is made that the journal does not lead to, or a crash would leak it."""
        if not self._around.journal.has_page(self._attempt):
            return
        enclosure = self._enclosures[task.part]
        enclosure.build()
        self._around.streams.create_log(self._attempt.lease, task.step)
        self._supervisor(task).prepare(enclosure.entrances)
        self._watch(task)

    def _launch(self, order: Launch) -> None:
        task = TaskId(order.step.name, order.part)
        self._launches[task] = order
        self._hand_over(task)
        self._check_memory_soon()

    def _hand_over(self, task: TaskId) -> None:
        """Give a supervisor its command, as soon as there is one of each."""
        order, supervisor = self._launches.get(task), self._supervisors[task]
        if order is not None and supervisor.awaits_command:
            grant = next(grant for grant in self.page.workload.grants if grant.part == task.part)
            self._enclosures[task.part].pin(grant.cpus)
            command = in_lease(order.step.command, self._attempt.lease, grant, order.hosts)
            supervisor.launch(command, has_input=order.step.input is not Input.NONE)

    def readers(self, step: str) -> list[Supervisor]:
        """The supervisors that feed a step its input."""
        return [each for task, each in self._supervisors.items() if task.step == step]

    def look(self, name: str) -> None:
        """A supervisor has rung."""
        for task in [task for task in self._supervisors if str(task) == name]:
            self._tell_status(task)

    def _kill(self) -> None:
        self._killed_at = self._loop.time()
        for supervisor in self._supervisors.values():
            supervisor.call_off()
        self._clear(_CLEAR_RETRY_S[0])

    def detach(self) -> None:
        """Stop watching, and leave the work running."""
        self._cancel_timer()
        for supervisor in self._supervisors.values():
            supervisor.call_off()
            if supervisor.ended is not None:
                self._loop.remove_reader(supervisor.ended)

    # Adoption

    def adopt(self) -> Workload:
        """The workload as it really stands. Events follow for whatever ended while no agent ran."""
        workload = self.page.workload
        if workload.released:
            return workload
        for folder in self._around.journal.folder(self._attempt).iterdir():
            if folder.is_dir():
                step, _, part = folder.name.rpartition(".")
                self._adopt(TaskId(step, int(part)))
        for task in list(self._supervisors):
            if self._supervisors[task].ended is None:
                self._supervisor_gone(task)
            else:
                self._watch(task)
                self._tell_status(task)
        for unstarted in (each for each in workload.tasks if each.id not in self._supervisors):
            if unstarted.state is not TaskState.EXITED:
                workload = workload.with_task(replace(unstarted, state=TaskState.PREPARING))
        self._check_memory_soon()
        if workload.main_tasks and not self._supervisors and not workload.ending:
            return Workload(workload.attempt, workload.shares, workload.limits_memory, workload.tasks)
        return workload

    def _adopt(self, task: TaskId) -> None:
        supervisor = self._supervisor(task)
        status = supervisor.status()
        if status.has_started:
            supervisor.attach()
        else:
            # It would end by itself now that its agent is gone, unless it is frozen.
            status.command.send(signal.SIGKILL)
            status.supervisor.send(signal.SIGKILL)
            del self._supervisors[task]

    def after_reboot(self) -> Workload:
        """Nothing is running. An exit code still counts, unless it is what a shutdown causes."""
        workload, now = self.page.workload, now_ms()
        statuses = {task.id: self._supervisor(task.id).status() for task in workload.main_tasks}
        codes = {status.exit_code for status in statuses.values()}
        if codes and not codes & {None, *_SHUTDOWN_CODES}:
            for task in workload.main_tasks:
                code = statuses[task.id].exit_code
                workload = workload.with_task(replace(task, state=TaskState.EXITED, exit_code=code))
            at_ms = max(status.exited_ms or 0 for status in statuses.values())
            workload = workload.ended(Ending(Cause.EXIT, at_ms, now))
        return replace(workload.ended(Ending(Cause.REBOOT, now, now)), killed=True, released=True)

    # Watching

    def _folder(self, task: TaskId) -> Path:
        return self._around.journal.folder(self._attempt) / str(task)

    def _supervisor(self, task: TaskId) -> Supervisor:
        log = self._around.streams.log(self._attempt.lease, task.step)
        supervisor = self._supervisors[task] = Supervisor(self._folder(task), log, self._around.bell)
        return supervisor

    def _watch(self, task: TaskId) -> None:
        ended = self._supervisors[task].ended
        assert ended is not None
        self._loop.add_reader(ended, self._supervisor_ended, task, ended)

    def _tell_status(self, task: TaskId) -> Status:
        status = self._supervisors[task].status()
        if status.exited_ms is not None:
            error = status.error
            if status.exit_code is None:
                error = "Its supervisor was killed, so its exit code is not known."
            out_of_memory = self._enclosures[task.part].was_out_of_memory()
            self._around.tell(
                Exited(self._attempt, task, status.exited_ms, status.exit_code, out_of_memory, error)
            )
        elif status.is_ready:
            self._hand_over(task)
            self._around.tell(Ready(self._attempt, task))
        return status

    def _supervisor_ended(self, task: TaskId, ended: int) -> None:
        self._loop.remove_reader(ended)
        self._supervisors[task].reap()
        self._supervisor_gone(task)
        if self._killed_at is not None:
            self._clear(_CLEAR_RETRY_S[0])

    def _supervisor_gone(self, task: TaskId) -> None:
        supervisor = self._supervisors[task]
        status = supervisor.status()
        if status.exited_ms is not None:
            self._tell_status(task)
        elif self._killed_at is None and not self._replace(task, status):
            error = "Its supervisor ended unexpectedly. The server's log may say why."
            self._around.tell(Exited(self._attempt, task, now_ms(), None, error=error))
        self._tell_if_drained()

    def _tell_if_drained(self) -> None:
        if all(each.ended is None for each in self._supervisors.values()):
            self._around.tell(Drained(self._attempt))

    def _replace(self, task: TaskId, status: Status) -> bool:
        """Give a task whose supervisor was killed another one."""
        supervisor = self._supervisors[task]
        if supervisor.replacements >= _REPLACEMENTS_MAX:
            return False
        supervisor.replacements += 1
        try:
            if status.has_started:
                supervisor.take_over()
            else:
                status.command.send(signal.SIGKILL)
                supervisor.prepare(self._enclosures[task.part].entrances)
        except OSError:
            return False
        self._watch(task)
        return True

    def _descendants(self, part: int) -> list[int]:
        return _descendants_of([each for task, each in self._supervisors.items() if task.part == part])

    def _clear(self, delay_s: float) -> None:
        """Kill until nothing is left. Supervisors end by themselves, once they have the last output."""
        assert self._killed_at is not None
        self._cancel_timer()
        living = [each for each in self._supervisors.values() if each.ended is not None]
        with suppress(OSError):
            self._everywhere(Enclosure.kill)
            if not living and all(enclosure.remove() for enclosure in self._enclosures.values()):
                self._around.tell(Cleared(self._attempt))
                return
        if self._loop.time() - self._killed_at > _SUPERVISOR_PATIENCE_S:
            for supervisor in living:
                supervisor.kill()
        self._timer = self._loop.call_later(delay_s, self._clear, min(2 * delay_s, _CLEAR_RETRY_S[1]))

    def _check_memory_soon(self) -> None:
        if self._timer is None and any(each.needs_memory_checks for each in self._enclosures.values()):
            self._timer = self._loop.call_later(_MEMORY_CHECK_S, self._check_memory)

    def _check_memory(self) -> None:
        self._timer = None
        if self.page.workload.has_cores and any(each.is_over_memory() for each in self._enclosures.values()):
            self._around.tell(OverMemory(self._attempt))
        else:
            self._check_memory_soon()

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _descendants_of(supervisors: list[Supervisor]) -> list[int]:
    """Their processes, found without a cgroup. Sessions find the orphans of a supervisor that was killed."""
    commands = (each.status().command for each in supervisors)
    sessions = {command.pid for command in commands if command.pid and not command.is_replaced}
    return descendants([each.pid for each in supervisors if each.pid], sessions)
