"""Commands that look at one lease: show, why and wait."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from sublet.cli import options, output
from sublet.cli.attached import attach
from sublet.cli.leases import graph
from sublet.protocol.facts import facts

if TYPE_CHECKING:
    from sublet.protocol.views.leases import LeaseView


@click.command()
@options.lease_argument
@output.json_option
def show(lease: int) -> None:
    """Show all about a lease.

    \b
      sublet show 7
    """
    client = options.connect()
    found = client.lease(lease)
    output.result(found, lambda: _describe(found, client.why(lease)["reason"]))


def _describe(lease: LeaseView, why: str) -> None:
    output.fields(facts(lease, why))
    if len(lease["steps"]) > bool(lease["command"]):
        click.echo()
        output.table(("STEP", "STATE", "TYPE", "DETAIL"), graph.rows(lease))


@click.command()
@options.lease_argument
@output.json_option
def why(lease: int) -> None:
    """Explain why a lease waits, is paused or has ended.

    \b
      sublet why 7
    """
    answer = options.connect().why(lease)
    state, reason = answer["state"], answer["reason"]
    rest = reason.removeprefix(f"It is {state}")
    output.result(
        answer, lambda: output.say(f"Lease {lease} is {state}{'. ' if rest == reason else ''}{rest}")
    )


@click.command()
@options.lease_argument
@output.json_option
def wait(lease: int) -> int:
    """Wait for a lease to end, and return its command's exit code.

    \b
      sublet wait 7 && echo passed
    """
    ended = options.connect().wait(lease)
    output.result(ended)
    return attach.exit_code(ended)
