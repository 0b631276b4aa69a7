"""A personal server's life: taking its home, adopting its work, serving, and stopping."""

import asyncio
import fcntl
import logging
import os
import pwd
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import replace

import uvicorn
import uvloop

from sublet.host.agent import Agent
from sublet.host.machine import ThisMachine, host_name
from sublet.model.clock import now_ms
from sublet.model.errors import Refused, Unavailable
from sublet.model.records import Snapshot
from sublet.protocol.home import Home, socket_address
from sublet.server.api.app import create_app
from sublet.server.api.context import Context
from sublet.server.control.pool import Pool
from sublet.server.control.reshaping import check_reshaping
from sublet.server.settings import Settings, read_settings
from sublet.server.writer import Writer
from sublet.store.store import Store

log = logging.getLogger(__name__)

_BACKLOG = 1024
_SHUTDOWN_PATIENCE_S = 3


def serve(home: Home, on_ready: Callable[[], None], *, force: bool = False) -> None:
    """Runs until it is told to stop, by a request, TERM or INT."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("alembic").setLevel(logging.WARNING)
    os.umask(0o077)
    home.create()
    try:
        with _only_server(home):
            uvloop.run(_serve(home, on_ready, force=force))
    except OSError as error:
        raise Unavailable(
            f"The server cannot use {error.filename or home.folder}: {error.strerror}."
        ) from None


def shed_inheritance() -> None:
    """A server outlives the command that happens to start it, so it must not keep that command's limits.

    Under `taskset` it would otherwise find a smaller machine, and fail the leases that no longer fit.
    """
    os.chdir("/")
    with suppress(OSError):
        os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(1))
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)


@contextmanager
def _only_server(home: Home) -> Iterator[None]:
    with home.server_lock.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"A server already runs in {home.folder}. `sublet server stop` stops it."
            raise Refused(message, code="already_running") from None
        yield


@contextmanager
def _listening(home: Home) -> Iterator[socket.socket]:
    home.socket.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        with socket_address(home.socket) as address:
            listener.bind(address)
        home.socket.chmod(0o600)
        listener.listen(_BACKLOG)
        try:
            yield listener
        finally:
            home.socket.unlink(missing_ok=True)


class _Http(uvicorn.Server):
    def capture_signals(self) -> "nullcontext[None]":  # type: ignore[override]
        """Signals are handled in `_serve`, which must send waiting clients away first."""
        return nullcontext()


def _this_machine(home: Home, settings: Settings, stored: Snapshot, *, force: bool) -> ThisMachine:
    """New settings must suit the machine and its leases. Old ones make do with what is left of it."""
    # The host keeps its first name, so that renaming the machine does not strand its bookings.
    record = next(iter(stored.hosts), None)
    name = record.host.name if record else host_name()
    this = ThisMachine(name, settings.for_host(name), home.agent)
    this.take_over()
    if record is None or record.settings != this.settings.digest:
        this.check_settings()
        if record and not force:
            check_reshaping(Pool(settings.rules, stored, now_ms()), this.machine().host, "sublet server run")
    this.keep_to_overhead()
    return this


async def _serve(home: Home, on_ready: Callable[[], None], *, force: bool) -> None:
    settings = read_settings(home.settings)
    rules = replace(settings.rules, own_account=_account())
    with ExitStack() as resources:
        store = resources.enter_context(closing(Store(home.store)))
        stored = store.snapshot()
        this = resources.enter_context(closing(_this_machine(home, settings, stored, force=force)))
        writer = Writer(store, rules, stored)
        del stored
        agent = Agent(home.agent, this, rules.catalogue)
        agent.report_to(writer.hear)
        resources.callback(agent.close)
        writer.connect(this.name, agent)
        await writer.round()

        def stop() -> None:
            # A socket that is gone, unlike one that is dead, tells waiting clients not to start a server.
            home.socket.unlink(missing_ok=True)
            writer.stop()
            http.should_exit = True

        app = create_app(Context(writer, home, settings, _account(), now_ms(), stop))
        http = _Http(
            uvicorn.Config(
                app,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="warning",
                access_log=False,
                backlog=_BACKLOG,
                timeout_graceful_shutdown=_SHUTDOWN_PATIENCE_S,
            )
        )
        loop = asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, stop)
        listener = resources.enter_context(_listening(home))
        log.info("Serving %s as process %d.", home.socket, os.getpid())
        on_ready()
        async with asyncio.TaskGroup() as tasks:
            loop.add_signal_handler(signal.SIGUSR2, lambda: tasks.create_task(writer.log_stacks()))
            tasks.create_task(writer.run())
            tasks.create_task(http.serve([listener]))
    log.info("Stopped. Workloads keep running.")


def _account() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())
