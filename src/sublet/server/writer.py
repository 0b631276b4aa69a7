"""The controller's shell, and the only writer: it takes all that waits, decides, commits and answers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from sublet.host.alarm import Alarm
from sublet.model.clock import now_ms
from sublet.model.errors import NotFound, SubletError, Unavailable, WrongState
from sublet.model.lease import Lease
from sublet.model.records import Snapshot
from sublet.model.stack import Input
from sublet.model.text import printable
from sublet.model.units import SECOND, counted
from sublet.protocol.link import Link
from sublet.server.control.controller import Controller
from sublet.server.control.events import Call, Change, Done, News, Round
from sublet.server.control.rules import Rules
from sublet.server.control.views import Views
from sublet.stack.core.reading import summary
from sublet.store.store import Store

log = logging.getLogger(__name__)

_RETRY_MS = SECOND
_HOST_PATIENCE_S = 5.0

_Shown = TypeVar("_Shown")


class Stopping(Unavailable):
    def __init__(self) -> None:
        super().__init__("The server is stopping. Its workloads keep running.", code="stopping")


class Writer:
    def __init__(self, store: Store, rules: Rules, stored: Snapshot) -> None:
        self._store = store
        self._rules = rules
        self._controller: Controller | None = Controller(rules, stored, now_ms())
        self._views: Views | None = None
        self.links: dict[str, Link] = {}
        self._heard: list[News] = []
        self._calls: list[tuple[Call, asyncio.Future[Done]]] = []
        self._work = asyncio.Event()
        self._alarm = Alarm(self._work.set)
        # Held from a round's first decision until its commit, so that nobody reads what may yet be undone.
        self._deciding = asyncio.Lock()
        self._watchers: dict[int | None, set[asyncio.Event]] = {}
        self.is_stopping = False

    def connect(self, host: str, link: Link) -> None:
        self.links[host] = link
        self._work.set()

    def hear(self, report: News) -> None:
        self._heard.append(report)
        self._work.set()

    async def run(self) -> None:
        while not (self.is_stopping and not self._calls):
            await self._work.wait()
            await self.round()
        self._alarm.set(None)

    def stop(self) -> None:
        """Finish the calls that were taken, and send away those who wait."""
        self.is_stopping = True
        self._work.set()
        for lease in self._watchers:
            self._wake(lease)

    # Writing

    async def call(self, call: Call) -> Done:
        """Returns once the call's effect is on disk and, if it changed a lease, once its host has it."""
        if self.is_stopping:
            raise Stopping
        answer: asyncio.Future[Done] = asyncio.get_running_loop().create_future()
        self._calls.append((call, answer))
        self._work.set()
        try:
            done = await answer
        except NotFound:
            if isinstance(call, Change) and (lease := await self.lease(call.lease)).state.is_final:
                raise WrongState(
                    f"It is too late: {lease.request} is over ({lease.state}).", code="over"
                ) from None
            raise
        if isinstance(call, Change):
            await self._until_hosts_follow()
        return done

    async def round(self) -> None:
        async with self._deciding:
            self._work.clear()
            calls, self._calls = self._calls, []
            try:
                outcome = await self._decide_and_commit([call for call, _ in calls])
            except Exception as error:
                self._fail(error, [answer for _, answer in calls])
                return
        for (_, answer), result in zip(calls, outcome.answers, strict=True):
            _settle(answer, result)
        self._publish(outcome)

    async def _decide_and_commit(self, calls: list[Call]) -> Round:
        keys = [call.key for call in calls if call.key]
        controller = await self._current()
        for host in self.links.keys() - controller.connections.keys():
            self.links[host].greet()
        heard, self._heard = self._heard, []
        self._work.clear()
        self._views = None

        def decide_and_commit() -> Round:
            known = self._store.receipts(keys) if keys else []
            past = filter(None, map(self._store.lease, controller.named_in(calls)))
            outcome = controller.step(now_ms(), heard, calls, known, past)
            if outcome.changes:
                self._store.commit(outcome.changes)
            return outcome

        # The loop also runs the embedded agent's timer, which neither a long plan nor a slow disk may delay.
        outcome = await asyncio.to_thread(decide_and_commit)
        self._alarm.set(controller.next_wake_ms())
        return outcome

    def _fail(self, error: Exception, answers: list[asyncio.Future[Done]]) -> None:
        """Forget all that was not committed. Hosts say hello to the next controller, so no report is lost."""
        self._controller = self._views = None
        self._alarm.set(now_ms() + _RETRY_MS)
        if isinstance(error, SubletError):
            log.error("%s", error.message)
        else:
            log.error("A round failed.", exc_info=error)
            error = SubletError(
                "The server met a fault of its own, and changed nothing. Its log has the details."
            )
        for answer in answers:
            _settle(answer, error)

    def _publish(self, outcome: Round) -> None:
        for host, desired in outcome.orders.items():
            self.links[host].desire(desired)
        for lease in outcome.changes.leases:
            self._wake(lease.id)
            if lease.state.is_final and any(step.input is not Input.NONE for step in lease.stack.steps):
                for link in self.links.values():
                    link.discard_input(lease.id)
        self._wake(None)

    async def _current(self) -> Controller:
        if self._controller is None:
            self._controller = Controller(
                self._rules, await asyncio.to_thread(self._store.snapshot), now_ms()
            )
        return self._controller

    async def _until_hosts_follow(self) -> None:
        """The change is durable already, so a silent host delays the answer but does not undo it."""
        async with self.reading() as controller:
            sent = {host: connection.sent for host, connection in controller.connections.items()}
        with suppress(TimeoutError):
            async with asyncio.timeout(_HOST_PATIENCE_S), self.watching(None) as changed:
                while not self.is_stopping:
                    changed.clear()
                    async with self.reading() as controller:
                        if all(
                            each.carried_out >= sent.get(host, 0)
                            for host, each in controller.connections.items()
                        ):
                            return
                    await changed.wait()

    # Reading

    @asynccontextmanager
    async def reading(self) -> AsyncIterator[Controller]:
        async with self._deciding:
            controller = await self._current()
            controller.pool.at(now_ms())
            yield controller

    def views(self, controller: Controller) -> Views:
        self._views = self._views or Views(controller.pool)
        return self._views

    async def show(self, lease_id: int, show: Callable[[Views, Lease], _Shown]) -> _Shown:
        """Something about a lease, whether it is live or in the store."""
        async with self.reading() as controller:
            views = self.views(controller)
            if lease_id in controller.pool.leases:
                return show(views, controller.pool.leases[lease_id])
        lease = await asyncio.to_thread(self._store.lease, lease_id)
        if lease is None or not lease.state.is_final:
            raise NotFound.of_lease(lease_id)
        return show(views, lease)

    async def lease(self, lease_id: int) -> Lease:
        return await self.show(lease_id, lambda _, lease: lease)

    async def log_stacks(self) -> None:
        async with self.reading() as controller:
            leases = [lease for lease in controller.pool.leases.values() if lease.sent]
            log.info("%s with a host.", counted(len(leases), "lease"))
            for lease in leases:
                log.info("%s", printable(f"{lease.request} is {lease.state}. {summary(lease.stack.steps)}"))

    async def history(self, after_id: int, count: int) -> list[Lease]:
        return await asyncio.to_thread(self._store.leases, after_id, count)

    async def until(self, lease_id: int, condition: Callable[[Lease], bool]) -> Lease:
        async with self.watching(lease_id) as changed:
            while not condition(lease := await self.lease(lease_id)):
                if self.is_stopping:
                    raise Stopping
                await changed.wait()
                changed.clear()
            return lease

    @asynccontextmanager
    async def watching(self, lease: int | None) -> AsyncIterator[asyncio.Event]:
        """An event that is set by each commit that changes the lease, or with None by each round."""
        changed = asyncio.Event()
        watchers = self._watchers.setdefault(lease, set())
        watchers.add(changed)
        try:
            yield changed
        finally:
            watchers.remove(changed)
            if not watchers:
                del self._watchers[lease]

    def _wake(self, lease: int | None) -> None:
        for changed in self._watchers.get(lease, ()):
            changed.set()


def _settle(answer: asyncio.Future[Done], result: Done | SubletError) -> None:
    if answer.cancelled():
        return
    if isinstance(result, Done):
        answer.set_result(result)
    else:
        answer.set_exception(result)
