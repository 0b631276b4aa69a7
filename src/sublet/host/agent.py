"""The agent's shell: it feeds events to the logic, and carries out the instructions that come back."""

import asyncio
import hashlib
import logging
import os
from collections import deque
from collections.abc import Callable
from pathlib import Path

from sublet.host.alarm import Alarm
from sublet.host.cgroups import Roots
from sublet.host.journal import Journal, Page
from sublet.host.logic import events
from sublet.host.logic.cores import Machine
from sublet.host.logic.state import HostState
from sublet.host.machine import boot_id
from sublet.host.sandbox import Sandbox, Surroundings
from sublet.host.streams import Streams
from sublet.host.supervision import Supervisor
from sublet.model.clock import now_ms
from sublet.protocol.link import Output
from sublet.protocol.orders import Desired
from sublet.protocol.reports import Hello, Report

log = logging.getLogger(__name__)

_LOOK_AGAIN_S = (0.002, 0.1)
_INPUT_AHEAD_BYTES = 4 << 20


class Agent:
    """Adopts the work that it finds in its folder. It is the Link of a host inside the server."""

    def __init__(
        self, folder: Path, machine: Machine, cgroups: Roots, send: Callable[[Report], None]
    ) -> None:
        self._cgroups = cgroups
        self._send = send
        self._boot_id = boot_id()
        self._streams = Streams(folder / "logs")
        self._journal = Journal(folder / "journal")
        self._events: deque[events.Event] = deque()
        self._alarm = Alarm(lambda: self._tell(events.Tick()))
        self._around = Surroundings(
            self._journal, self._streams, folder / "bell", cgroup_prefix(folder), self._tell
        )
        self._bell = _opened_fifo(self._around.bell)
        asyncio.get_running_loop().add_reader(self._bell, self._answer_bell)

        self._is_busy = True
        self._sandboxes = {
            page.workload.attempt: Sandbox(page, self._around) for page in self._journal.pages()
        }
        adopted = [
            sandbox.adopt() if sandbox.page.boot_id == self._boot_id else sandbox.after_reboot()
            for sandbox in self._sandboxes.values()
        ]
        self._state = HostState(machine, self._boot_id, adopted)
        while self._events:
            self._state.handle(self._events.popleft(), now_ms())
        self._is_busy = False

    def close(self) -> None:
        """Workloads go on running."""
        self._is_busy = True
        self._alarm.set(None)
        asyncio.get_running_loop().remove_reader(self._bell)
        os.close(self._bell)
        for sandbox in self._sandboxes.values():
            sandbox.detach()

    def hello(self) -> Hello:
        return self._state.hello(now_ms())

    def desire(self, desired: Desired) -> None:
        self._tell(desired)

    async def read_output(self, lease: int, step: str, offset: int, *, wait: bool) -> list[Output]:
        delay_s, delay_max_s = _LOOK_AGAIN_S
        while not (outputs := self._streams.read_output(lease, step, offset)) and wait:
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, delay_max_s)
        return outputs

    async def write_input(self, lease: int, step: str, offset: int, data: bytes) -> None:
        delay_s, delay_max_s = _LOOK_AGAIN_S
        while offset - _INPUT_AHEAD_BYTES > self._input_read(lease, step):
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, delay_max_s)
        self._streams.write_input(lease, step, offset, data)
        self._wake_readers(lease, step)

    def discard_input(self, lease: int) -> None:
        self._streams.discard_input(lease)

    def _readers(self, lease: int, step: str) -> list[Supervisor]:
        sandboxes = (sandbox for attempt, sandbox in self._sandboxes.items() if attempt.lease == lease)
        return [reader for sandbox in sandboxes for reader in sandbox.readers(step)]

    def _input_read(self, lease: int, step: str) -> int:
        return max((reader.status().input_read for reader in self._readers(lease, step)), default=0)

    def _wake_readers(self, lease: int, step: str) -> None:
        for reader in self._readers(lease, step):
            reader.wake()

    def _answer_bell(self) -> None:
        rung = os.read(self._bell, 1 << 20).decode(errors="replace").split()
        by_name = {str(attempt): sandbox for attempt, sandbox in self._sandboxes.items()}
        for attempt, _, task in (name.partition("/") for name in dict.fromkeys(rung)):
            if attempt in by_name:
                by_name[attempt].look(task)

    def _tell(self, event: events.Event) -> None:
        """Carrying out an instruction can cause an event, which waits until the others are done."""
        self._events.append(event)
        if self._is_busy:
            return
        self._is_busy = True
        now = now_ms()
        try:
            while self._events:
                now = now_ms()
                for instruction in self._state.handle(self._events.popleft(), now):
                    self._attempt_to(instruction)
        finally:
            self._is_busy = False
            self._alarm.set(self._state.next_wake_ms(now))
        if report := self._state.report(now):
            self._send(report)

    def _attempt_to(self, instruction: events.Instruction) -> None:
        try:
            self._carry_out(instruction)
        except OSError as error:
            log.exception("%s failed for attempt %s.", type(instruction).__name__, instruction.attempt)
            # Work that has started is worth more than its page, as on a full disk.
            is_noted_only = isinstance(instruction, events.Record | events.CloseInput)
            if not (is_noted_only and self._journal.has_page(instruction.attempt)):
                place = f" ({error.filename})" if error.filename else ""
                self._tell(events.Broken(instruction.attempt, f"Its host failed: {error.strerror}{place}."))

    def _carry_out(self, instruction: events.Instruction) -> None:
        attempt = instruction.attempt
        if isinstance(instruction, events.Record) and attempt not in self._sandboxes:
            page = Page(self._boot_id, self._cgroups, instruction.workload)
            self._sandboxes[attempt] = Sandbox(page, self._around)
        if isinstance(instruction, events.CloseInput):
            self._streams.close_input(attempt.lease, instruction.step)
            self._wake_readers(attempt.lease, instruction.step)
        elif isinstance(instruction, events.Forget):
            self._sandboxes.pop(attempt, None)
            self._journal.erase(attempt)
        else:
            self._sandboxes[attempt].carry_out(instruction)


def cgroup_prefix(folder: Path) -> str:
    """Tells this agent's cgroups from those of another pool on the same machine."""
    return f"sublet-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:8]}"


def _opened_fifo(path: Path) -> int:
    """Opened for writing too, so that it never reads as closed."""
    if not path.is_fifo():
        os.mkfifo(path)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)
