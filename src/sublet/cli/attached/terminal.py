"""The user's terminal, standing in for one on a host: raw while its program runs, and of the same size."""

from __future__ import annotations

import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from sublet.cli import output
from sublet.client import Client
from sublet.model.errors import SubletError

if TYPE_CHECKING:
    from sublet.protocol.views.leases import OutputEvent

_ROWS, _COLUMNS = 24, 80


class Terminal:
    """Whenever nothing is there to take its keys it is as the user had it, so that Ctrl-C works."""

    def __init__(self) -> None:
        self.first_size = _size()
        self._usual: list[Any] | None = None
        self._lock = threading.Lock()
        self._resizes: SimpleQueue[None] = SimpleQueue()

    def note_trouble(self, text: str) -> None:
        self._restore()
        output.note(text)

    def lent_to(self, client: Client, lease: int, step: str) -> AbstractContextManager[None]:
        """Like `lent`, and the step's own terminal follows the size of this one."""
        threading.Thread(target=self._forward_sizes, args=(client, lease, step), daemon=True).start()
        signal.signal(signal.SIGWINCH, lambda *_: self._resizes.put(None))
        return self.lent()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """The terminal is put back as it was at the end, also if that is by a signal."""
        for fatal in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(fatal, lambda number, _: sys.exit(128 + number))
        try:
            yield
        finally:
            self._restore()

    def following(self, events: Iterable[OutputEvent]) -> Iterator[OutputEvent]:
        """Passes events on, and is raw while the lease runs. A prompt may come before the news of that."""
        state = None
        for event in events:
            state = event["lease"]["state"] if "lease" in event else state
            if state in ("queued", "planned", "paused"):
                self._restore()
            elif state == "running" or "data" in event:
                self._make_raw()
            yield event

    def _make_raw(self) -> None:
        with self._lock, suppress(termios.error):
            if self._usual is None:
                self._usual = termios.tcgetattr(0)
                tty.setraw(0, termios.TCSADRAIN)
                output.is_raw = os.isatty(2)
                self._resizes.put(None)

    def _restore(self) -> None:
        with self._lock, suppress(termios.error):
            if self._usual is not None:
                usual, self._usual, output.is_raw = self._usual, None, False
                termios.tcsetattr(0, termios.TCSADRAIN, usual)

    def _forward_sizes(self, client: Client, lease: int, step: str) -> None:
        sent = self.first_size
        while True:
            self._resizes.get()
            with suppress(SubletError, OSError):
                if (size := _size()) != sent:
                    client.resize_terminal(lease, step, size)
                    sent = size


def _size() -> dict[str, int]:
    """With a usual size for a serial line, which has none."""
    columns, rows = os.get_terminal_size(0)
    return {"rows": rows or _ROWS, "columns": columns or _COLUMNS}
