"""A pool, and the ways in which a script gets leases from it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, overload

from sublet.client import Client, Destination, keys, outcomes, values
from sublet.model.errors import BadInput, Slot
from sublet.scripting import keywords, records, running
from sublet.scripting.keywords import (
    BookKeywords,
    Duration,
    Folder,
    QueueKeywords,
    ShapeKeywords,
    Time,
    text_of,
)
from sublet.scripting.lease import Lease
from sublet.scripting.records import Event, Host, Image
from sublet.scripting.running import Command, Result

if TYPE_CHECKING:
    from sublet.protocol.views import LeaseView


def connect(server: str | None = None, *, token: str | None = None, fingerprint: str | None = None) -> Pool:
    """The pool that the `sublet` command would use, or the one at `server`.

    A server that is named here gets nothing from SUBLET_TOKEN, which may be meant for another pool.
    """
    if server is None and (token or fingerprint):
        raise BadInput("A token or a fingerprint needs the server that it is for.", field=["server"])
    destination = (
        Destination.find()
        if server is None
        else Destination.of_servers(server, token, fingerprint, source="sublet.connect()")
    )
    client = Client(destination, notify=lambda news: running.log.warning("%s", news))
    client.server(start=True)
    return Pool(client)


class Pool:
    """It keeps no connection open, so threads may share it and it needs no closing."""

    def __init__(self, client: Client) -> None:
        self._client = client

    # Getting resources

    def lease(self, *, time: Duration, **options: Unpack[QueueKeywords]) -> Lease:
        """Queue for resources, and return once they are yours. Use it in a `with`, which frees them."""
        keywords.check_known(options, QueueKeywords)
        return self._take({**options, "time": keywords.required("time", time)}).__enter__()

    @overload
    def run(
        self,
        command: Command,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        text: Literal[False] = False,
        check: bool = False,
        chdir: Folder | None = None,
        env: Mapping[str, str] | None = None,
        time: Duration | None = None,
        **options: Unpack[QueueKeywords],
    ) -> Result[bytes]: ...

    @overload
    def run(
        self,
        command: Command,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        text: Literal[True],
        check: bool = False,
        chdir: Folder | None = None,
        env: Mapping[str, str] | None = None,
        time: Duration | None = None,
        **options: Unpack[QueueKeywords],
    ) -> Result[str]: ...

    def run(
        self,
        command: Command,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        text: bool = False,
        check: bool = False,
        chdir: Folder | None = None,
        env: Mapping[str, str] | None = None,
        time: Duration | None = None,
        **options: Unpack[QueueKeywords],
    ) -> Result[Any]:
        """Queue a command in a lease of its own, and wait for it. Ctrl-C cancels the lease."""
        keywords.check_known(options, QueueKeywords)
        run = running.Run(command, input, capture_output, text, check)
        request = running.request_for(self._client, command, chdir, env, has_input=input is not None)
        lease = self._take({**options, "time": time}, request)
        with running.undone_on_failure(lease.cancel):
            result = run.follow(self._client, lease._view, "main", outcomes.of_lease)
        return run.checked(result)

    def submit(
        self,
        command: Command,
        *,
        chdir: Folder | None = None,
        env: Mapping[str, str] | None = None,
        time: Duration | None = None,
        **options: Unpack[QueueKeywords],
    ) -> Lease:
        """Queue a command and return at once, as `sublet run -d` does."""
        keywords.check_known(options, QueueKeywords)
        return self._take({**options, "time": time}, running.request_for(self._client, command, chdir, env))

    def book(
        self,
        command: Command | None = None,
        *,
        at: Time,
        time: Duration,
        chdir: Folder | None = None,
        env: Mapping[str, str] | None = None,
        **options: Unpack[BookKeywords],
    ) -> Lease:
        """Book resources for a set time, with or without a command, and return at once."""
        keywords.check_known(options, BookKeywords)
        request = None if command is None else running.request_for(self._client, command, chdir, env)
        return self._take({**options, "at": keywords.required("at", at), "time": time}, request)

    def apply(self, file: str | os.PathLike[str], *, key: str | None = None) -> Lease:
        """Take a lease from a stack file, and return at once."""
        from sublet.client.stack_file import read_stack_file
        from sublet.client.stack_request import stack_request

        source = read_stack_file(Path(file))
        with source.located():
            return self._submit(stack_request(self._client, source, Path(file).parent), key)

    def when(self, *, time: Duration, after: Time = "now", **shape: Unpack[ShapeKeywords]) -> list[Slot]:
        """The earliest slots that `book` would accept."""
        keywords.check_known(shape, ShapeKeywords)
        request = keywords.fields_of({**shape, "time": time}) | {"after": values.time(text_of(after))}
        return [
            Slot(datetime.fromisoformat(each["start"]), datetime.fromisoformat(each["end"]))
            for each in self._client.when(request)
        ]

    def _take(self, given: Mapping[str, object], command: Mapping[str, object] | None = None) -> Lease:
        fields = keywords.fields_of(given)
        key = fields.pop("key", None)
        return self._submit(keys.with_kind(fields) | {"command": command}, key)

    def _submit(self, request: Mapping[str, object], key: str | None) -> Lease:
        def undo(made: LeaseView) -> None:
            self._client.cancel(made["id"], series=made["series"] is not None)

        view = running.unless_interrupted(lambda key: self._client.submit(request, key), undo, key)
        return Lease(self._client, view)

    # Looking

    def ls(self, *, all: bool = False) -> list[Lease]:
        """The live leases, or all of them."""
        return [Lease(self._client, view) for view in self._client.leases(ended=all)]

    def show(self, id: int) -> Lease:
        return Lease(self._client, self._client.lease(values.number(text_of(id))))

    def hosts(self) -> list[Host]:
        return list(map(records.host_of, self._client.hosts()))

    def images(self) -> list[Image]:
        return list(map(records.image_of, self._client.images()))

    def events(
        self,
        *,
        last: int | None = None,
        lease: int | None = None,
        host: str | None = None,
        follow: bool = False,
    ) -> Iterator[Event]:
        """All of them or the last few, the oldest first. To `follow` goes on with each new one, for ever."""
        # Even with none to show, the latest says where to follow from.
        past = self._client.events(last=None if last is None else last or 1, lease=lease, host=host)
        later = self._client.follow_events(past[-1]["id"] if past else 0, lease=lease, host=host)
        return map(records.event_of, chain(past if last != 0 else (), later if follow else ()))
