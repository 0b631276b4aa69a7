"""`sublet usage`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from sublet.cli import options, output
from sublet.cli.files import written_whole
from sublet.model.clock import now_ms
from sublet.model.errors import BadInput
from sublet.model.times import stamp
from sublet.model.units import HOUR, counted

if TYPE_CHECKING:
    from sublet.protocol.views import HostView, LeaseView

_STANDARD_OUTPUT = Path("-")


@click.command()
@click.option(
    "--export",
    type=click.Path(path_type=Path, allow_dash=True),
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write the history as a trace for `simulate`: SWF if FILE ends in .swf, or else LWF.",
)
@click.option("--since", type=options.TIME, help="Only leases submitted from then on.")
@output.json_option
def usage(export: Path | None, since: str | None) -> None:
    """Show what each user and project has used.

    \b
      sublet usage --since '2027-01-01 00:00'
      sublet usage --export past.lwf && sublet simulate past.lwf --order arrival --order fair
    """
    if export == _STANDARD_OUTPUT and output.wants_json:
        raise BadInput("--json needs standard output to itself, so give --export a file.")
    if since is not None and (since.startswith("+") or since > stamp(now_ms())):
        raise BadInput("--since needs a time in the past, such as 'today 09:00' or '2027-01-05 00:00'.")
    client = options.connect()
    leases = [each for each in client.leases(ended=True) if each["submitted"] >= (since or "")]
    if export is not None:
        _export(client.hosts(), leases, export)
        return
    totals = _totals(leases)
    rows = [
        (
            each["user"],
            each["project"],
            each["leases"],
            *(f"{each[n]:,.2f}" for n in ("cpu_hours", "gpu_hours", "price")),
        )
        for each in totals
    ]
    output.result(
        totals, lambda: output.table(("USER", "PROJECT", "LEASES", "CPU HOURS", "GPU HOURS", "PRICE"), rows)
    )


def _totals(leases: Sequence[LeaseView]) -> list[dict[str, Any]]:
    """Of leases that have started. Work inside a booking is part of that booking's use."""
    groups: defaultdict[tuple[str, str], list[LeaseView]] = defaultdict(list)
    for lease in leases:
        if lease["started"] and lease["within"] is None and not lease["is_maintenance"]:
            groups[lease["owner"], lease["project"] or ""].append(lease)

    def hours(lease: LeaseView, amount: str) -> float:
        parts: Any = (lease["shape"], *lease["shape"]["also"])
        return float(sum(each[amount] * each["parts"] for each in parts) * lease["worked_ms"] / HOUR)

    return [
        {
            "user": user,
            "project": project or None,
            "leases": len(own),
            "cpu_hours": round(sum(hours(lease, "cpus") for lease in own), 6),
            "gpu_hours": round(sum(hours(lease, "gpus") for lease in own), 6),
            "price": round(sum(lease["price"] for lease in own), 4),
        }
        for (user, project), own in sorted(groups.items())
    ]


def _export(hosts: Sequence[HostView], leases: Sequence[LeaseView], path: Path) -> None:
    from sublet.sim.export import lwf_lines, swf_lines
    from sublet.sim.history import trace_of

    trace = trace_of(hosts, leases)
    lines = (swf_lines if path.name.lower().removesuffix(".gz").endswith(".swf") else lwf_lines)(
        trace.hosts, trace.jobs
    )
    with written_whole(path) as write:
        write(lines)
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in trace.dropped.items())
    output.note(
        f"Wrote {counted(len(trace.jobs), 'lease')}" + (f", and left out {left_out}." if left_out else ".")
    )
    output.result({"file": str(path), "leases": len(trace.jobs), "dropped": trace.dropped})
