"""`sublet doctor`."""

import os
from pathlib import Path

import click

from sublet.cli import output
from sublet.model.cpuset import CpuSet, format_cpus
from sublet.model.units import counted, format_size
from sublet.protocol.home import Home


@click.command()
@click.option(
    "--sysroot",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Read another machine's CPUs from a copy of its /sys under this folder.",
)
@output.json_option
def doctor(sysroot: Path | None) -> None:
    """Say what this machine has, and what Sublet can enforce on it."""
    from sublet.host import machine
    from sublet.server.embedded import cgroups_for
    from sublet.server.settings import read_settings

    topology = machine.read_topology(sysroot or Path("/"))
    counts = {"cpus": len(topology.cpus), "cores": len(topology.cores), "numa_nodes": topology.numa_nodes}
    cores = f"on {counted(len(topology.cores), 'core')} in {counted(topology.numa_nodes, 'NUMA node')}"
    lines: list[tuple[str, object]] = [
        ("CPUs", f"{len(topology.cpus)} ({format_cpus(topology.cpus)}), {cores}")
    ]
    if sysroot is not None:
        output.result(counts | {"enforces": {}}, lambda: output.fields(lines))
        return

    home = Home.find()
    enforced = machine.enforcement(cgroups_for(read_settings(home.settings).for_host(machine.host_name())))
    usable = format_cpus(CpuSet(os.sched_getaffinity(0)))
    lines += [("Usable", usable), ("Memory", format_size(machine.memory_bytes())), ("Home", home.folder)]

    def describe() -> None:
        output.fields(lines)
        click.echo()
        output.table(
            ("ENFORCES", "BY", "NOTE"), [(each.job, each.mechanism, each.limit) for each in enforced]
        )

    details = {
        "usable_cpus": usable,
        "memory_bytes": machine.memory_bytes(),
        "enforces": {each.job: each.mechanism for each in enforced},
        "notes": {each.job: each.limit for each in enforced},
    }
    output.result(counts | details, describe)
