"""Commands that get resources: run, book, when and exec."""

from typing import Any

import click

from sublet.cli import attach, options, output, wording
from sublet.cli.options import DURATION, TIME
from sublet.client import Client

_COMMAND_LAST = {"allow_interspersed_args": False}


@click.command(context_settings=_COMMAND_LAST)
@options.shape_options
@click.option(
    "-t", "--time", "duration_ms", type=DURATION, help="Time limit. Without one it runs while there is room."
)
@click.option("--now", is_flag=True, help="Start at once, pausing queued work, or be refused.")
@click.option("-d", "--detach", is_flag=True, help="Print the id and return.")
@options.lease_options
@output.json_option
@click.argument("command", nargs=-1, required=True)
def run(
    command: tuple[str, ...], now: bool, detach: bool, chdir: str | None, key: str | None, **asked: Any
) -> int:
    """Queue a command, relay its input and output, and return its exit code.

    Ctrl-C cancels the lease. Losing this client does not.

    \b
      sublet run -- make test
      sublet run -c 8 --mem 16G -t 2h -d -- ./train.py
    """
    has_input = not detach and attach.has_input()
    asked |= {
        "kind": "now" if now else "queued",
        "command": options.command_request(command, chdir, has_input=has_input),
    }
    client = options.connect()
    if detach:
        return _announce(client.submit(asked, key))
    client.server(start=True)
    interrupts = attach.Interrupts()
    lease = client.submit(asked, key)
    interrupts.use(lambda: _cancel(client, lease["id"]))
    output.note(wording.submitted(lease))
    ended = attach.attach(client, lease, "main", forward_input=has_input)
    output.result(ended)
    return attach.exit_code(ended)


@click.command(context_settings=_COMMAND_LAST)
@options.shape_options
@click.option("--at", type=TIME, required=True, help="The start: 14:00, 'fri 09:00', +10m, now or RFC 3339.")
@click.option(
    "-t", "--time", "duration_ms", type=DURATION, required=True, help="How long, as in 90s or 1h30m."
)
@options.lease_options
@output.json_option
@click.argument("command", nargs=-1)
def book(command: tuple[str, ...], chdir: str | None, key: str | None, **asked: Any) -> int:
    """Book resources for a set time, with or without a command.

    A booking is accepted or refused at once. Without a command, it holds its resources for `exec`.

    \b
      sublet book --at 14:00 -t 2h -c 4 --dedicated -- ./bench.sh
      sublet book --at 'fri 09:00' -t 8h -G 1
    """
    asked |= {"kind": "at", "command": options.command_request(command, chdir) if command else None}
    return _announce(options.connect().submit(asked, key))


def _cancel(client: Client, lease: int) -> None:
    cancelled = client.cancel(lease)
    if cancelled["state"] == "ending":
        output.note(f"{wording.standing(cancelled)} Press Ctrl-C again to stop waiting for it.")


def _announce(lease: Any) -> int:
    output.note(wording.submitted(lease))
    output.result(lease, lambda: click.echo(lease["id"]))
    return 0


@click.command()
@options.shape_options
@click.option(
    "-t", "--time", "duration_ms", type=DURATION, required=True, help="How long, as in 90s or 1h30m."
)
@click.option("--after", type=TIME, default="now", help="Look from this time on.")
@output.json_option
def when(**asked: Any) -> None:
    """Find the earliest slots that `book` would accept.

    \b
      sublet when -c 16 --dedicated -t 4h
    """
    slots = options.connect().when(asked)
    rows = [(slot["start"], slot["end"]) for slot in slots]
    output.result(slots, lambda: output.table(("START", "END"), rows, exact=True))


@click.command("exec")
@options.chdir_option
@output.json_option
@options.lease_argument
@click.argument("command", nargs=-1, required=True)
def execute(lease: int, command: tuple[str, ...], chdir: str | None) -> int:
    """Run a command inside a running lease.

    Ctrl-C stops the command with TERM, and a second one with KILL. The lease goes on.

    \b
      sublet exec 7 -- nproc
    """
    has_input = attach.has_input()
    asked = options.command_request(command, chdir, has_input=has_input)
    client = options.connect()
    client.server(start=True)
    interrupts = attach.Interrupts()
    added = client.add_step(lease, asked)
    step = added["step"]
    interrupts.use(
        lambda: client.stop_step(lease, step, "TERM"), lambda: client.stop_step(lease, step, "KILL")
    )
    after = attach.attach(client, added["lease"], step, forward_input=has_input)
    code = attach.step_exit_code(after, step)
    output.result({"step": step, "exit_code": code, "lease": after})
    return code
