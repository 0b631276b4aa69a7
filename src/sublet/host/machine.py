"""Reading this machine's CPUs and memory, and what Sublet can enforce on it."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from sublet.host.cgroups import Roots
from sublet.host.logic.cores import Machine
from sublet.model.cpuset import CpuSet, format_cpus, parse_cpus
from sublet.model.errors import BadInput
from sublet.model.host import Cell, Host
from sublet.model.shape import Counters, Labels
from sublet.model.units import format_size


@dataclass(frozen=True, slots=True)
class Topology:
    """The online CPUs."""

    cores: tuple[CpuSet, ...]
    numa_nodes: int

    @property
    def cpus(self) -> CpuSet:
        return CpuSet().union(*self.cores)


def read_topology(sysroot: Path = Path("/")) -> Topology:
    system = sysroot / "sys/devices/system"
    online = _cpus_in(system / "cpu/online")
    if not online:
        raise BadInput(f"{system / 'cpu/online'} lists no CPUs, or is missing. Is {sysroot} a Linux root?")
    siblings = {cpu: _cpus_in(system / f"cpu/cpu{cpu}/topology/thread_siblings_list") for cpu in online}
    cores = {(others & online) | {cpu} for cpu, others in siblings.items()}
    nodes = sum(bool(_cpus_in(file) & online) for file in system.glob("node/node[0-9]*/cpulist"))
    return Topology(tuple(sorted(cores, key=min)), max(nodes, 1))


def _cpus_in(file: Path) -> CpuSet:
    try:
        return parse_cpus(file.read_text(errors="replace").strip("\0\n "))
    except OSError:
        return CpuSet()


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def memory_bytes() -> int:
    return psutil.virtual_memory().total


def host_name() -> str:
    return socket.gethostname().partition(".")[0] or "localhost"


def describe(
    name: str, wanted: int | CpuSet | None, memory: int | None, counters: Counters, labels: Labels
) -> Machine:
    """This machine as one cell: the CPUs that this process may use, unless the settings want fewer."""
    allowed = CpuSet(os.sched_getaffinity(0))
    if isinstance(wanted, int) and wanted > len(allowed):
        raise BadInput(f"host.cpus is {wanted:,}, but Sublet may use only {len(allowed)} CPUs here.")
    in_order = [cpu for core in read_topology().cores for cpu in sorted(core & allowed)]
    cpus = CpuSet(in_order[-wanted:]) if isinstance(wanted, int) else wanted or allowed
    if not cpus <= allowed:
        raise BadInput(
            f"host.cpus names CPUs {format_cpus(cpus - allowed)}, but Sublet may use only "
            f"{format_cpus(allowed)} here."
        )
    if memory is not None and memory > memory_bytes():
        raise BadInput(f"host.memory is more than the {format_size(memory_bytes())} that this machine has.")
    cores = tuple(filter(None, (core & cpus for core in read_topology().cores)))
    # A cell's cores must be interchangeable, so unlike ones all count as the smallest.
    cell = Cell(len(cores), min(map(len, cores)), memory or memory_bytes())
    return Machine(Host(name, (cell,), counters, labels), (cores,))


@dataclass(frozen=True, slots=True)
class Enforcement:
    job: str
    mechanism: str
    limit: str


def enforcement(roots: Roots) -> list[Enforcement]:
    """How each kind of confinement is done with these cgroups, and where it stops."""

    def by(job: str, root: Path | None, holds: str, fallback: str, weakness: str) -> Enforcement:
        if root is None:
            return Enforcement(job, fallback, weakness)
        return Enforcement(job, "cgroup v2" if root == roots.tree else "cgroup v1", holds)

    outsiders = "processes outside Sublet may still run on dedicated cores"
    tracked = next(iter(roots.folders), None)
    return [
        by("cpus", roots.cpuset, outsiders, "affinity", f"a command can widen it, and {outsiders}"),
        by("memory", roots.memory, "for leases that give --mem", "sampling", "a brief peak can pass unseen"),
        by("freeze", roots.tree, "a command cannot tell", "signals", "a command can see SIGCONT, or send it"),
        by("kill", tracked, "every descendant", "subreaper", "daemons escape if their supervisor is killed"),
        Enforcement("gpus", "environment", "CUDA_VISIBLE_DEVICES is set, and a command can ignore it"),
    ]
