"""Standing in for a command that runs in a lease: its input, its output, Ctrl-C and its exit code."""

from __future__ import annotations

import binascii
import errno
import os
import select
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from queue import Queue
from typing import TYPE_CHECKING

from sublet.cli import output, wording
from sublet.client import Client
from sublet.model.errors import SubletError, WrongState

if TYPE_CHECKING:
    from sublet.cli.terminal import Terminal
    from sublet.protocol.views import LeaseView, OutputEvent

TIME_LIMIT, CANCELLED = 124, 130
_CODES = {"done": 0, "expired": TIME_LIMIT, "cancelled": CANCELLED}
_IN_THE_BACKGROUND_S = 0.2
_EVENTS_AHEAD = 64
_INPUT_CHUNK_BYTES = 1 << 20


def has_input() -> bool:
    try:
        mine = os.fstat(0)
    except OSError:
        return False
    return not (stat.S_ISCHR(mine.st_mode) and mine.st_rdev == os.stat(os.devnull).st_rdev)


class Interrupts:
    """Gives each Ctrl-C to the next of some actions, once there are any. After the last, Ctrl-C leaves."""

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] | None = None
        self._is_pending = False
        signal.signal(signal.SIGINT, lambda *_: self._act())

    def use(self, *actions: Callable[[], object]) -> None:
        self._actions = list(actions)
        if self._is_pending:
            self._act()

    def _act(self) -> None:
        if self._actions is None and not self._is_pending:
            self._is_pending = True
        elif not self._actions:
            raise KeyboardInterrupt
        else:
            with suppress(WrongState):
                self._actions.pop(0)()


def attach(
    client: Client, lease: LeaseView, step: str, terminal: Terminal | None, *, forward_input: bool
) -> LeaseView:
    """Relay a step until it is over, and return its lease as it stands then."""
    if forward_input:
        # A job in the background that reads its terminal then gets an error, instead of being stopped.
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)
        threading.Thread(target=_forward_input, args=(client, lease["id"], step), daemon=True).start()
    events = client.output(lease["id"], step, follow=True, attach=forward_input)
    try:
        with terminal.lent_to(client, lease["id"], step) if terminal else nullcontext():
            for news in relay(terminal.following(events) if terminal else events):
                tell_change(lease, news)
                lease = news
    except BrokenPipeError:
        # In a pipeline the command would get SIGPIPE. Left alone, it might write to its log for ever.
        with suppress(WrongState):
            client.cancel(lease["id"]) if step == "main" else client.stop_step(lease["id"], step, "TERM")
        raise
    return lease


def relay(events: Iterable[OutputEvent]) -> Iterable[LeaseView]:
    """Write the output among some events, and yield the rest."""
    for event in events:
        if "data" in event:
            write(event["stream"], binascii.a2b_base64(event["data"]))
        elif "lease" in event:
            yield event["lease"]


def together(streams: Mapping[str, Iterable[OutputEvent]]) -> Iterator[tuple[str, OutputEvent]]:
    """The events of several streams as they come, each with its stream's name."""
    news: Queue[tuple[str, OutputEvent] | SubletError | None] = Queue(_EVENTS_AHEAD)

    def follow(name: str) -> None:
        try:
            for event in streams[name]:
                news.put((name, event))
        except SubletError as error:
            news.put(error)
        news.put(None)

    for name in streams:
        threading.Thread(target=follow, args=(name,), daemon=True).start()
    for _ in streams:
        while item := news.get():
            if isinstance(item, SubletError):
                raise item
            yield item


def write(stream: str, text: bytes) -> None:
    """JSON needs standard output to itself."""
    descriptor, data = 1 if stream == "stdout" and not output.wants_json else 2, memoryview(text)
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def tell_change(old: LeaseView, new: LeaseView) -> None:
    change = (old["state"], new["state"])
    if change == ("paused", "running"):
        output.note(f"Lease {new['id']} has resumed.")
    elif new["state"] == "paused" and old["state"] != "paused":
        output.note(wording.standing(new))
    elif old["migration"] and new["parts"][0]["host"] == old["migration"]["to"]:
        output.note(f"Lease {new['id']} has migrated to host {old['migration']['to']}.")
    elif new["reason"] not in (None, old["reason"]) and new["state"] in ("queued", "starting", "running"):
        output.note(f"Lease {new['id']}: {new['reason']}")


def _forward_input(client: Client, lease: int, step: str) -> None:
    offset = 0
    try:
        while data := read_input():
            client.write_input(lease, step, offset, data)
            offset += len(data)
        client.close_input(lease, step)
    except WrongState:
        return
    except SubletError as error:
        # A command that saw its input end here would take a part for the whole.
        output.note(f"{error.message} The command is stopped, as it cannot get all of its input.")
        with suppress(SubletError):
            client.stop_step(lease, step, "KILL")


def read_input() -> bytes:
    while True:
        try:
            return os.read(0, _INPUT_CHUNK_BYTES)
        except BlockingIOError:
            select.select([0], [], [])
        except OSError as error:
            if error.errno != errno.EIO or not os.isatty(0):
                return b""
            time.sleep(_IN_THE_BACKGROUND_S)


def exit_code(lease: LeaseView) -> int:
    """The code that stands for a lease that is over. Says why, unless its command just exited."""
    code = _CODES.get(lease["state"], lease["exit_code"] or output.OWN_ERROR)
    if code and lease["is_private"]:
        output.note(f"{wording.standing(lease)} Only {lease['owner']} and admins can see how it ended.")
    elif code and lease["reason"] != f"It exited with code {code}.":
        output.note(f"Lease {lease['id']}: {lease['reason']}")
    return code


def has_main(lease: LeaseView) -> bool:
    return any(node["role"] == "main" for node in lease["stack"]["graph"])


def step_exit_code(lease: LeaseView, step: str) -> int:
    """A step's own code, unless it was the end of its lease that stopped it."""
    found = lease["steps"].get(step)
    if found and "exit_code" in found and not found.get("was_stopped"):
        return found["exit_code"]
    if found and "error" in found and not found.get("was_stopped"):
        output.note(found["error"])
        return output.OWN_ERROR
    output.note(f"Lease {lease['id']} ended before the command did. {lease['reason'] or ''}".strip())
    by_the_clock = lease["state"] == "expired" or (lease["state"] == "done" and not has_main(lease))
    return TIME_LIMIT if by_the_clock else CANCELLED if lease["state"] == "cancelled" else output.OWN_ERROR
