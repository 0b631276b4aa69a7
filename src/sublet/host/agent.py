"""The agent's shell: it feeds events to the logic, and carries out the instructions that come back."""

import asyncio
import logging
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
from sublet.host.premises import Premises
from sublet.host.programs import host_failure
from sublet.host.supervision import Supervisor
from sublet.host.tenancy import Tenancy
from sublet.model.clock import now_ms
from sublet.protocol.link import Output
from sublet.protocol.orders import Desired
from sublet.protocol.reports import Hello, Report
from sublet.stack.core.declaration import Catalogue

log = logging.getLogger(__name__)

_LOOK_AGAIN_S = (0.002, 0.1)
_INPUT_AHEAD_BYTES = 4 << 20


class Agent:
    """Adopts the work that it finds in its folder. It is the Link of a host inside the server."""

    def __init__(
        self,
        folder: Path,
        machine: Machine,
        cgroups: Roots,
        catalogue: Catalogue,
        send: Callable[[Report], None],
    ) -> None:
        self._cgroups = cgroups
        self._catalogue = catalogue
        self._send = send
        self._boot_id = boot_id()
        self._premises = Premises(folder, catalogue.site)
        self._streams = self._premises.streams
        self._journal = Journal(self._premises.journal)
        self._events: deque[events.Event] = deque()
        self._alarm = Alarm(lambda: self._tell(events.Tick()))
        self._is_busy = False
        self._tenancies = {page.workload.attempt: self._tenancy(page) for page in self._journal.pages()}
        self._state = HostState(
            machine, self._boot_id, [each.adopt(self._boot_id) for each in self._tenancies.values()]
        )

    def _tenancy(self, page: Page) -> Tenancy:
        return Tenancy(page, self._journal, self._premises, self._catalogue, self._tell)

    def close(self) -> None:
        """Workloads go on running."""
        self._is_busy = True
        self._alarm.set(None)
        self._premises.close()
        for tenancy in self._tenancies.values():
            tenancy.detach()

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
        sandboxes = (
            tenancy.sandbox for attempt, tenancy in self._tenancies.items() if attempt.lease == lease
        )
        return [child.supervisor for each in sandboxes for child in each.leased if child.id.step == step]

    def _input_read(self, lease: int, step: str) -> int:
        return max((reader.status().input_read for reader in self._readers(lease, step)), default=0)

    def _wake_readers(self, lease: int, step: str) -> None:
        for reader in self._readers(lease, step):
            reader.wake()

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
        except Exception as error:
            log.exception("%s failed for attempt %s.", type(instruction).__name__, instruction.attempt)
            # Work that has started is worth more than its page, as on a full disk.
            if not (isinstance(instruction, events.Record) and self._journal.has_page(instruction.attempt)):
                self._tell(events.Broken(instruction.attempt, host_failure(error)))

    def _carry_out(self, instruction: events.Instruction) -> None:
        attempt = instruction.attempt
        if isinstance(instruction, events.Record) and attempt not in self._tenancies:
            self._tenancies[attempt] = self._tenancy(Page(self._boot_id, self._cgroups, instruction.workload))
        if isinstance(instruction, events.Forget):
            self._tenancies[attempt].forget(then=lambda: self._tenancies.__delitem__(attempt))
        else:
            self._tenancies[attempt].carry_out(instruction)
