"""The API's routes as methods. They take and return its JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast
from urllib.parse import quote

from sublet.client.transport import BROKEN, Transport, WhenAbsent
from sublet.model.errors import Unavailable
from sublet.protocol.home import Home

if TYPE_CHECKING:
    from sublet.protocol.views import (
        ConfigView,
        ExecView,
        HostView,
        LeaseView,
        MoveView,
        OutputEvent,
        RevisionView,
        ServerView,
        Slot,
        WhyView,
    )

Body = Mapping[str, object]

_PAGE = 1000


class Client:
    """A change carries an idempotency key, made up if none is given, so a crash never doubles it."""

    def __init__(self, home: Home | None = None, notify: Callable[[str], None] = lambda _: None) -> None:
        self._transport = Transport(home, notify)
        self.home = self._transport.home

    def submit(self, request: Body, key: str | None = None) -> LeaseView:
        return cast("LeaseView", self._change("/leases", request, key))

    def check(self, request: Body) -> list[MoveView]:
        return cast("list[MoveView]", self._call("POST", "/leases/check", request))

    def leases(self, *, ended: bool = False, series: int | None = None) -> list[LeaseView]:
        found: list[LeaseView] = []
        which = f"ended={ended}" if series is None else f"series={series}"
        while True:
            after = found[-1]["id"] if found else 0
            page = self._call("GET", f"/leases?{which}&after={after}&limit={_PAGE}")
            found += page
            if len(page) < _PAGE:
                return found

    def lease(self, lease: int) -> LeaseView:
        return cast("LeaseView", self._call("GET", f"/leases/{lease}"))

    def why(self, lease: int) -> WhyView:
        return cast("WhyView", self._call("GET", f"/leases/{lease}/why"))

    def wait(self, lease: int) -> LeaseView:
        self.lease(lease)
        return cast("LeaseView", self._call("GET", f"/leases/{lease}/wait", absent=WhenAbsent.WAIT))

    def watch(self, lease: int) -> Iterator[LeaseView]:
        """The lease after each change, until it is over."""
        while True:
            for event in self._events(f"/v1/leases/{lease}/watch", WhenAbsent.WAIT):
                if "lease" not in event:
                    return
                yield event["lease"]

    def revise(
        self, lease: int, steps: Body, *, dry_run: bool = False, key: str | None = None
    ) -> RevisionView:
        body = {"steps": steps, "dry_run": dry_run}
        return cast("RevisionView", self._change(f"/leases/{lease}/stack", body, key, "PUT"))

    def recover(self, lease: int) -> LeaseView:
        return cast("LeaseView", self._change(f"/leases/{lease}/recover", {}))

    def cancel(self, lease: int, *, force: bool = False, series: bool = False) -> LeaseView:
        body = {"force": force, "series": series}
        return cast("LeaseView", self._call("POST", f"/leases/{lease}/cancel", body))

    def extend(self, lease: int, by_ms: int | Literal["max"], key: str | None = None) -> LeaseView:
        return cast("LeaseView", self._change(f"/leases/{lease}/extend", {"by_ms": by_ms}, key))

    def move(self, lease: int, at: str, key: str | None = None) -> LeaseView:
        return cast("LeaseView", self._change(f"/leases/{lease}/move", {"at": at}, key))

    def pause(self, lease: int, for_ms: int | None = None) -> LeaseView:
        return cast("LeaseView", self._change(f"/leases/{lease}/pause", {"for_ms": for_ms}))

    def resume(self, lease: int) -> LeaseView:
        return cast("LeaseView", self._call("POST", f"/leases/{lease}/resume"))

    def add_step(self, lease: int, command: Body) -> ExecView:
        return cast("ExecView", self._change(f"/leases/{lease}/steps", command))

    def signal(
        self, lease: int, step: str, attempt: int, values: Mapping[str, str], error: str | None = None
    ) -> None:
        """It waits out a server that is down, since the step would otherwise wait for ever."""
        body = {"attempt": attempt, "values": values, "error": error}
        self._call("POST", f"{_step(lease, step)}/signal", body, absent=WhenAbsent.WAIT)

    def stop_step(self, lease: int, step: str, name: Literal["TERM", "KILL"]) -> None:
        self._call("POST", f"{_step(lease, step)}/stop", {"signal": name})

    def write_input(self, lease: int, step: str, offset: int, data: bytes) -> None:
        path, headers = (
            f"/v1{_step(lease, step)}/input?offset={offset}",
            {"Content-Type": "application/octet-stream"},
        )
        self._transport.send("PUT", path, data, headers, WhenAbsent.WAIT).close()

    def close_input(self, lease: int, step: str) -> None:
        self._call("DELETE", f"{_step(lease, step)}/input", absent=WhenAbsent.WAIT)

    def output(
        self, lease: int, step: str, *, follow: bool = False, attach: bool = False
    ) -> Iterator[OutputEvent]:
        """Each byte once, across any number of restarts of the server."""
        offset, absent = "0", WhenAbsent.WAIT if attach or follow else WhenAbsent.START
        while True:
            path = f"/v1{_step(lease, step)}/output?offset={offset}&follow={follow}&attach={attach}"
            for event in self._events(path, absent):
                if event.get("end") == "over":
                    return
                offset = event.get("offset", offset)
                yield event

    def _events(self, path: str, absent: WhenAbsent) -> Iterator[OutputEvent]:
        with self._transport.send("GET", path, None, {}, absent) as response:
            try:
                while (line := response.readline()).endswith(b"\n"):
                    yield json.loads(line)
            except BROKEN:
                return

    def when(self, request: Body) -> list[Slot]:
        return cast("list[Slot]", self._call("POST", "/when", request))

    def hosts(self, at: str | None = None) -> list[HostView]:
        return cast("list[HostView]", self._call("GET", f"/hosts?at={quote(at)}" if at else "/hosts"))

    def config(self) -> ConfigView:
        return cast("ConfigView", self._call("GET", "/config"))

    def server(self, *, start: bool = False) -> ServerView:
        absent = WhenAbsent.START if start else WhenAbsent.FAIL
        return cast("ServerView", self._call("GET", "/server", absent=absent))

    def stop_server(self) -> ServerView:
        """Returns once the server has let go of its home."""
        from sublet.client.launcher import wait_until_stopped

        stopped = cast("ServerView", self._call("POST", "/server/stop", absent=WhenAbsent.FAIL))
        wait_until_stopped(self.home)
        return stopped

    def _change(self, path: str, body: Body, key: str | None = None, method: str = "POST") -> Any:
        header = quote(os.fsencode(key), safe="") if key else os.urandom(16).hex()
        return self._call(method, path, body, {"Idempotency-Key": header})

    def _call(
        self,
        method: str,
        path: str,
        body: Body | None = None,
        headers: dict[str, str] | None = None,
        absent: WhenAbsent = WhenAbsent.START,
    ) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        for _ in range(2):
            with self._transport.send(method, f"/v1{path}", data, headers, absent) as response:
                try:
                    return json.loads(response.read() or "null")
                except BROKEN:
                    continue
        raise Unavailable(f"The server keeps dropping the connection. {self.home.log} may say why.")


def _step(lease: int, step: str) -> str:
    return f"/leases/{lease}/steps/{quote(os.fsencode(step), safe='')}"
