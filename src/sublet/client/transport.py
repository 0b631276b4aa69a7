"""HTTP over a server's Unix socket: finding the server, starting it, and repeating what a crash cut short."""

import http.client
import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from sublet.model.errors import Refused, Unavailable, quoted
from sublet.protocol.errors import error_from
from sublet.protocol.home import Home, socket_address

_TRIES_MAX = 4
_START_PATIENCE_S = 30
_LOOK_AGAIN_S = 0.1

BROKEN = (ConnectionError, http.client.HTTPException)


class WhenAbsent(Enum):
    """What to do if no personal server runs."""

    START = auto()
    FAIL = auto()
    WAIT = auto()
    """Replace one that crashed, but wait out one that was stopped on purpose."""


class NoServer(Unavailable):
    default_code = "no_server"


class Transport:
    """Each request has its own connection, so threads and signal handlers may share this."""

    def __init__(self, home: Home | None = None, notify: Callable[[str], None] = lambda _: None) -> None:
        self._configured = None if home else os.environ.get("SUBLET_SERVER") or None
        self.home = home or (Home(_socket_of(self._configured).parent) if self._configured else Home.find())
        self._socket = _socket_of(self._configured) if self._configured else self.home.socket
        self._notify = notify

    def send(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str], absent: WhenAbsent
    ) -> http.client.HTTPResponse:
        """A successful response. The request must be safe to repeat."""
        breaks = 0
        while breaks < _TRIES_MAX:
            connection = http.client.HTTPConnection("sublet")
            connection.sock = self._connect(absent)
            try:
                response = _exchange(connection, method, path, body, headers)
                if response.status < 400:
                    return response
                error = error_from(response.status, json.load(response))
            except BROKEN:
                breaks += absent is not WhenAbsent.WAIT
                time.sleep(_LOOK_AGAIN_S)
                continue
            if error.code != "stopping":
                raise error
        raise Unavailable(f"The server keeps dropping the connection. {self.home.log} may say why.")

    def _connect(self, absent: WhenAbsent) -> socket.socket:
        may_start = not self._configured and "SUBLET_LEASE" not in os.environ
        has_notified = False
        while (found := self._dial()) is None:
            is_patient = absent is WhenAbsent.WAIT and self.home.folder.exists()
            # Only a crash leaves a socket behind.
            if may_start and (absent is WhenAbsent.START or (is_patient and self._socket.exists())):
                return self._start()
            if not is_patient:
                raise NoServer(self._why_absent(absent))
            if not has_notified:
                self._notify("The server has stopped, and the lease goes on. Waiting for the server.")
            has_notified = True
            time.sleep(_LOOK_AGAIN_S)
        return found

    def _why_absent(self, absent: WhenAbsent) -> str:
        if self._configured:
            return f"No server answers at SUBLET_SERVER={self._configured}. Start it, or unset that."
        if absent is WhenAbsent.START:
            return f"No server runs in {self.home.folder}, and none is started from inside a lease."
        return f"No server runs in {self.home.folder}."

    def _start(self) -> socket.socket:
        from sublet.client import launcher

        deadline = time.monotonic() + _START_PATIENCE_S
        with launcher.sole_starter(self.home):
            while (found := self._dial()) is None:
                try:
                    launcher.start_server(self.home)
                except Refused as refusal:
                    if refusal.code != "already_running":
                        raise
                    # Another server has the lock, and is still starting or stopping.
                    time.sleep(_LOOK_AGAIN_S)
                if (found := self._dial()) is not None:
                    break
                if time.monotonic() > deadline:
                    raise Unavailable(f"The server does not answer. {self.home.log} may say why.")
            return found

    def _dial(self) -> socket.socket | None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            with socket_address(self._socket) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            if isinstance(error, FileNotFoundError | ConnectionRefusedError):
                return None
            raise Unavailable(f"Cannot reach the server at {self._socket}: {error.strerror}.") from None
        return connection


def _exchange(
    connection: http.client.HTTPConnection,
    method: str,
    path: str,
    body: bytes | None,
    headers: dict[str, str],
) -> http.client.HTTPResponse:
    # A server that refuses a request for its size answers before it has read it all.
    with suppress(BrokenPipeError):
        connection.request(method, path, body, headers | {"Connection": "close"})
    return connection.getresponse()


def _socket_of(server: str) -> Path:
    path = server.removeprefix("unix://").removeprefix("unix:")
    if not path.startswith("/"):
        raise NoServer(
            f"Cannot reach {quoted(server, 100)}, which SUBLET_SERVER names. "
            "Give a server's socket, as in unix:/path/to/sublet.sock, or unset it."
        )
    return Path(path)
