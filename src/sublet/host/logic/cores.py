"""Choosing real cores and GPUs. The planner counted them; which ones is decided here, at each start."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from sublet.host.logic.workload import Workload
from sublet.model.cpuset import CpuSet, format_cpus, parse_cpus
from sublet.model.host import Host
from sublet.model.lease import Grant
from sublet.protocol.orders import Share


@dataclass(frozen=True, slots=True)
class Machine:
    host: Host
    cores: tuple[tuple[CpuSet, ...], ...]
    """For each cell, the CPUs of each of its cores."""
    gpus: tuple[int, ...] = ()
    """Their indices, if they do not count from 0."""

    @property
    def cpus(self) -> CpuSet:
        return CpuSet().union(*(core for cell in self.cores for core in cell))


def landlord(workload: Workload, workloads: Iterable[Workload]) -> Workload | None:
    """The booking that it runs inside. Once that has gone, it counts against the host like any other."""
    if workload.within is None:
        return None
    return next(
        (each for each in workloads if each.attempt.lease == workload.within and each.has_cores), None
    )


def neighbours(booking: Workload | None, workloads: Collection[Workload]) -> list[Workload]:
    """Those inside a booking, or with None those that are inside none."""
    return [each for each in workloads if landlord(each, workloads) is booking]


def inside(machine: Machine, booking: Workload) -> Machine:
    """What a running booking offers to work that is queued inside it."""
    held = list(zip(booking.shares, booking.grants, strict=True))
    own, cores = _dedicated([booking]), []
    for number, cell in enumerate(machine.cores):
        pool = parse_cpus(",".join(grant.cpus for share, grant in held if share.cell == number))
        cores.append(tuple(core for core in cell if core <= own) or (pool,))
    host = machine.host.inside([(share.cell, share.part) for share in booking.shares])
    return Machine(host, tuple(cores), tuple(gpu for grant in booking.grants for gpu in grant.gpus))


def has_room(machine: Machine, workload: Workload, others: Collection[Workload]) -> bool:
    """Whether what is really here leaves room. A release can be late, whatever the plan says."""
    running = [*workload.shares, *(share for other in others if other.has_cores for share in other.shares)]
    present = [*workload.shares, *(share for other in others if other.has_memory for share in other.shares)]
    for number in {share.cell for share in workload.shares}:
        cell = machine.host.cells[number]
        memory = sum(share.part.memory_bytes for share in present if share.cell == number)
        if memory > cell.memory_bytes or not cell.can_run([s.part for s in running if s.cell == number]):
            return False
    return sum(share.part.gpus for share in present) <= machine.host.gpus


def granted(machine: Machine, workload: Workload, others: Collection[Workload]) -> tuple[Grant, ...]:
    """Cores and GPUs for a start or a thaw. A thaw keeps its GPUs, and its cores if they are free."""
    taken = _dedicated(others)
    used_gpus = {gpu for other in others if other.has_memory for grant in other.grants for gpu in grant.gpus}
    free_gpus = (gpu for gpu in machine.gpus or range(machine.host.gpus) if gpu not in used_gpus)
    before = {grant.part: grant for grant in workload.grants}
    grants = []
    for share in workload.shares:
        grant = before.get(share.number)
        if grant is None:
            grant = Grant(share.number, "", tuple(next(free_gpus) for _ in range(share.part.gpus)))
        if share.part.dedicated:
            cpus = _own_cores(machine, share, taken, preferred=parse_cpus(grant.cpus))
            taken |= cpus
            grant = replace(grant, cpus=format_cpus(cpus))
        grants.append(grant)
    return tuple(grants)


def _own_cores(machine: Machine, share: Share, taken: CpuSet, preferred: CpuSet) -> CpuSet:
    """The highest cores are taken first, since the system's own work leans towards CPU 0."""
    free = [core for core in reversed(machine.cores[share.cell]) if not core & taken]
    free.sort(key=lambda core: not core <= preferred)
    return CpuSet().union(*free[: machine.host.cells[share.cell].cores_for(share.part.cpus)])


def shared_pools(machine: Machine, workloads: Iterable[Workload]) -> list[str]:
    """For each cell, the CPUs that shared work floats over: all that are not dedicated."""
    taken = _dedicated(workloads)
    return [format_cpus(CpuSet().union(*cores) - taken) for cores in machine.cores]


def floated(workload: Workload, pools: list[str]) -> Workload:
    """With its shared parts on their pools. Only frozen work can find its pool empty, and it stays put."""
    grants = tuple(
        grant if share.part.dedicated or not pools[share.cell] else replace(grant, cpus=pools[share.cell])
        for share, grant in zip(workload.shares, workload.grants, strict=True)
    )
    return workload if grants == workload.grants else replace(workload, grants=grants)


def with_aside(workload: Workload, machine: Machine, pools: list[str]) -> Workload:
    """What it runs off its leased cores goes on the shared ones or, if there are none, wherever it can."""
    if not (workload.aside_cpus or any(task.runs_aside for task in workload.tasks)):
        return workload
    return replace(workload, aside_cpus=format_cpus(parse_cpus(",".join(pools)) or machine.cpus))


def _dedicated(workloads: Iterable[Workload]) -> CpuSet:
    lists = (
        grant.cpus
        for workload in workloads
        if workload.has_cores
        for share, grant in zip(workload.shares, workload.grants, strict=True)
        if share.part.dedicated
    )
    return parse_cpus(",".join(lists))
