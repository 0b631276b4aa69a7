"""Commands that look at leases: ls, show, why, logs and wait."""

from __future__ import annotations

import binascii
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import TYPE_CHECKING

import click

from sublet.cli import attach, graph, options, output, wording
from sublet.client.outcomes import OVER
from sublet.client.streams import logged_steps, together
from sublet.model.units import format_duration
from sublet.protocol.facts import facts

if TYPE_CHECKING:
    from sublet.protocol.views import LeaseView, OutputEvent


@click.command()
@click.option("-a", "--all", "ended", is_flag=True, help="Include leases that are over.")
@click.option("--mine", is_flag=True, help="Only your own.")
@click.option("-w", "--watch", is_flag=True, help="Go on as they change. With --json, one value a line.")
@output.json_option
def ls(ended: bool, mine: bool, watch: bool) -> None:
    """List the live leases.

    \b
      sublet ls --mine -a
      sublet ls --watch
    """
    client = options.connect()
    user = client.server(start=True)["user"] if mine or watch else None

    def listed() -> list[LeaseView]:
        return [lease for lease in client.leases(ended=ended) if not mine or lease["owner"] == user]

    if watch:
        _watch(listed() for _ in client.changes())
    else:
        _list(listed())


def _list(leases: list[LeaseView]) -> None:
    output.result(leases, lambda: output.table(*_table(leases)))


def _watch(listings: Iterable[list[LeaseView]]) -> None:
    if sys.stdout.isatty() and not output.wants_json:
        with output.live_table() as show:
            for leases in listings:
                show(*_table(leases))
        return
    for _, alike in groupby(listings, _table):
        _list(next(alike))
        click.echo(nl=not output.wants_json)


def _table(leases: list[LeaseView]) -> tuple[list[str], list[list[object]]]:
    headings = ["ID", "NAME", "OWNER", "STATE", "CPUS", "HOSTS", "START", "START IS", "TIME"]
    rows = [dict(zip(headings, _row(lease), strict=True)) for lease in leases]
    if len({lease["owner"] for lease in leases}) < 2:
        headings.remove("OWNER")
    if len({host for lease in leases for host in _hosts(lease)}) < 2:
        headings.remove("HOSTS")
    return headings, [[row[heading] for heading in headings] for row in rows]


def _row(lease: LeaseView) -> tuple[object, ...]:
    shape = lease["shape"]
    state = lease["state"] + (output.AT_RISK if lease["risk"] else "")
    count = sum(each["cpus"] * each["parts"] for each in (shape, *shape["also"]))
    cpus = "all" if lease["is_maintenance"] else f"{count}{' ded.' if shape['dedicated'] else ''}"
    hosts = wording.some(_hosts(lease)) or None
    certainty = lease["start_is"] or (_why_no_estimate(lease) if lease["state"] == "queued" else None)
    if certainty != "actual" and lease["state"] in OVER:
        certainty = "actual" if lease["started"] else None
    time = format_duration(lease["duration_ms"]) + ("+" if lease["open_ended"] else "")
    return lease["id"], lease["name"], lease["owner"], state, cpus, hosts, lease["start"], certainty, time


def _hosts(lease: LeaseView) -> list[str]:
    return list(dict.fromkeys(part["host"] for part in lease["parts"] if part["host"]))


def _why_no_estimate(lease: LeaseView) -> str:
    if lease["after"]:
        return f"after {', '.join(map(str, lease['after'][:5]))}"
    return f"inside {lease['within']}" if lease["within"] else "too far back to estimate"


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
@click.option("-f", "--follow", is_flag=True, help="Go on until the lease is over.")
@click.option("--step", help="Only this step, as `show` names it.")
@options.lease_argument
@output.json_option
def logs(lease: int, follow: bool, step: str | None) -> int:
    """Print what a lease's steps wrote, each stream to its own.

    It exits with 1 if some of that is on a host that does not answer.

    \b
      sublet logs -f 7
      sublet logs --step db 7
    """
    client = options.connect()
    found = client.lease(lease)
    names = [step] if step else logged_steps(found)
    streams = {name: client.output(lease, name, follow=follow) for name in names}
    seen: set[str] = set()
    named = together(streams) if follow else _in_turn(streams)
    events = _noting(seen, _headed(named, found, len(names)))
    if output.wants_json:
        output.result(_collected(events))
    else:
        for _ in attach.relay(events):
            pass
        if not (follow or found["started"] or "data" in seen):
            output.note(f"Lease {lease} is {found['state']}. It has not started, so it has no output.")
    return 1 if "missing" in seen else 0


def _noting(keys: set[str], events: Iterable[OutputEvent]) -> Iterator[OutputEvent]:
    for event in events:
        keys.update(event)
        yield event


def _in_turn(streams: Mapping[str, Iterable[OutputEvent]]) -> Iterator[tuple[str, OutputEvent]]:
    return ((name, event) for name, events in streams.items() for event in events)


def _headed(events: Iterable[tuple[str, OutputEvent]], lease: LeaseView, steps: int) -> Iterator[OutputEvent]:
    """Where there are several steps or hosts, a heading marks each change from one to another."""
    last = ""
    for name, event in events:
        lease = event.get("lease", lease)
        if "data" in event and not output.wants_json:
            host = event.get("host") if len(_hosts(lease)) > 1 else None
            heading = " on ".join(filter(None, (name if steps > 1 else None, host)))
            if heading and heading != last:
                click.echo(f"==> {output.readable(heading)} <==", err=True)
            last = heading
        yield event


def _collected(events: Iterable[OutputEvent]) -> dict[str, str]:
    streams = {"stdout": bytearray(), "stderr": bytearray()}
    for event in events:
        if "data" in event:
            streams[event["stream"]] += binascii.a2b_base64(event["data"])
    return {name: data.decode(errors="replace") for name, data in streams.items()}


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
