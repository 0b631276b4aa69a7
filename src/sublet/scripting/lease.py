"""One lease, and all that a script can do with it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Self, overload

from sublet.client import Client, outcomes, streams, values
from sublet.model.errors import SubletError, Unavailable, WrongState
from sublet.scripting import running
from sublet.scripting.keywords import Duration, Folder, Time, text_of
from sublet.scripting.records import Logs, Part, Why, instant, why_of
from sublet.scripting.running import Command, Result

if TYPE_CHECKING:
    from sublet.protocol.views import ExecView, LeaseView, OutputEvent


class Lease:
    """Its attributes are as of its latest call. `with` waits until it runs, and cancels it afterwards."""

    def __init__(self, client: Client, view: LeaseView) -> None:
        self._client = client
        self._view = view

    def __repr__(self) -> str:
        return f"<Lease {self.id} {self.state}>"

    def __enter__(self) -> Self:
        with running.undone_on_failure(self.cancel):
            self._until_it_runs()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.cancel()
        except WrongState:
            self.refresh()

    @property
    def id(self) -> int:
        return self._view["id"]

    @property
    def name(self) -> str | None:
        return self._view["name"]

    @property
    def owner(self) -> str:
        return self._view["owner"]

    @property
    def kind(self) -> str:
        return self._view["kind"]

    @property
    def state(self) -> str:
        return self._view["state"]

    @property
    def start(self) -> datetime | None:
        return instant(self._view["start"])

    @property
    def end(self) -> datetime | None:
        return instant(self._view["end"])

    @property
    def parts(self) -> list[Part]:
        return [
            Part(host=each["host"], cpus=each["cpus"], gpus=tuple(each["gpus"]))
            for each in self._view["parts"]
        ]

    @property
    def exit_code(self) -> int | None:
        return self._view["exit_code"]

    @property
    def reason(self) -> str | None:
        return self._view["reason"]

    @property
    def json(self) -> Mapping[str, Any]:
        """All that `sublet show --json` prints."""
        return self._view

    # Looking

    def refresh(self) -> None:
        self._view = self._client.lease(self.id)

    def why(self) -> Why:
        return why_of(self._client.why(self.id))

    def logs(self, *, step: str | None = None) -> Logs:
        """What its steps have written so far."""
        self.refresh()
        captured = running.Captured()
        for name in [step] if step else streams.logged_steps(self._view):
            for news in streams.relay(_whole(self._client.output(self.id, name)), captured.write):
                self._view = news
        stdout, stderr = captured.read(text=True)
        return Logs(stdout=stdout, stderr=stderr)

    def wait(self) -> int:
        """Wait until it is over, and return the code that `sublet wait` would exit with."""
        self._view = self._client.wait(self.id)
        return outcomes.of_lease(self._view).code

    def _until_it_runs(self) -> None:
        for news in self._client.watch(self.id):
            self._view = news
            if self.state in ("running", "stuck"):
                break
        has_run = self.state in ("running", "done") or self.exit_code is not None
        if not has_run:
            raise WrongState(f"Lease {self.id} is {self.state}. {self.reason or ''}".strip())

    # Working inside it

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
    ) -> Result[Any]:
        """Run a command inside it, as `sublet exec` does. Ctrl-C stops the command, and the lease goes on."""
        run = running.Run(command, input, capture_output, text, check)
        added = self._add_step(
            running.request_for(self._client, command, chdir, env, has_input=input is not None)
        )

        def judge(after: LeaseView) -> outcomes.Outcome:
            self._view = after
            return outcomes.of_step(after, added["step"])

        with running.undone_on_failure(lambda: self._stop(added)):
            result = run.follow(self._client, added["lease"], added["step"], judge)
        return run.checked(result)

    exec = run

    def _add_step(self, request: Mapping[str, object]) -> ExecView:
        """A booking may pause the lease between two commands, which is no reason for a script to fail."""
        while True:
            try:
                return running.unless_interrupted(
                    lambda key: self._client.add_step(self.id, request, key), self._stop
                )
            except WrongState:
                self.refresh()
                if self.state != "paused":
                    raise
            self._until_it_runs()

    def _stop(self, added: ExecView) -> None:
        self._client.stop_step(self.id, added["step"], "TERM")

    # Changing it

    def cancel(self, *, force: bool = False, series: bool = False) -> None:
        self._view = self._client.cancel(self.id, force=force, series=series)

    def extend(self, by: Duration) -> None:
        """Longer, or shorter as with "-30m". "max" takes as much as fits."""
        self._view = self._client.extend(
            self.id, "max" if by == "max" else values.signed_duration(text_of(by))
        )

    def move(self, at: Time) -> None:
        self._view = self._client.move(self.id, values.time(text_of(at)))

    def pause(self, time: Duration | None = None) -> None:
        """It resumes by itself after that time, or after an hour."""
        self._view = self._client.pause(self.id, None if time is None else values.duration(text_of(time)))

    def resume(self) -> None:
        self._view = self._client.resume(self.id)

    def migrate(self, to: str | None = None) -> None:
        """Move its virtual machine to another host, and wait for that."""
        self._view, has_moved = outcomes.of_migration(self._client, self._client.migrate(self.id, to))
        if not has_moved:
            cause = self._view["migration_error"] or f"It is {self.state}."
            raise SubletError(f"Lease {self.id} did not migrate. {cause}", code="not_migrated")


def _whole(events: Iterable[OutputEvent]) -> Iterator[OutputEvent]:
    for event in events:
        if missing := event.get("missing"):
            raise Unavailable(f"Some of the output is on {', '.join(missing)}, which does not answer.")
        yield event
