"""One attempt's real processes: an enclosure for each part, one beside them all, and the programs in each."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from sublet.host.cgroups import Roots
from sublet.host.child import Child, ChildId
from sublet.host.enclosure import Allowance, Enclosure
from sublet.host.logic.machine import Gpu
from sublet.host.premises import Premises
from sublet.host.seating import Seating
from sublet.model.cpuset import CpuSet, format_cpus, parse_cpus
from sublet.model.lease import Grant
from sublet.protocol.orders import Attempt, Share
from sublet.stack.contract import Room

_ASIDE = -1
_REMOVE_RETRY_S = 0.05


class Sandbox:
    def __init__(
        self,
        attempt: Attempt,
        premises: Premises,
        parts: Mapping[int, tuple[Roots, Allowance]],
        aside: Roots,
        hosts: tuple[str, ...] = (),
        gpus: Sequence[Gpu] = (),
        cores: Sequence[CpuSet] = (),
    ) -> None:
        """`gpus` and `cores` are all that the machine has."""
        self.attempt = attempt
        self.premises = premises
        self.parts = list(parts)
        self.memory_limits = {part: allowance.memory_bytes for part, (_, allowance) in parts.items()}
        self._gpus = gpus
        self._cores = cores
        self.shares: dict[int, Share] = {}
        self.hosts = hosts
        self.folder = premises.journal / str(attempt)
        self.children: dict[ChildId, Child] = {}
        self.grants: dict[int, Grant] = {}
        self.is_frozen = self.is_killed = self.was_rebooted = False
        self.on_gone: Callable[[], None] = lambda: None
        self.on_fault: Callable[[OSError], None] = lambda _: None
        """A program cannot be confined, so it is not started."""
        self.is_on_record: Callable[[], bool] = lambda: True
        """Nothing is made that no record leads to, or a crash would leak it."""
        self._aside_cpus = ""
        self._enclosures = {
            place: Enclosure(
                cgroups.under(f"{premises.cgroup_prefix}-{attempt}.{'aside' if place == _ASIDE else place}"),
                allowance,
                partial(self._descendants, place),
            )
            for place, (cgroups, allowance) in (*parts.items(), (_ASIDE, (aside, Allowance())))
        }

    @property
    def leased(self) -> list[Child]:
        """In the order in which they started, so each comes after those that it needs."""
        children = [child for child in self.children.values() if not child.id.is_aside]
        return sorted(children, key=lambda child: child.started_ms or float("inf"))

    @property
    def has_leftovers(self) -> bool:
        ended = (child for child in self.leased if child.outcome and not child.is_gone.is_set())
        return any(child.enclosure.pids() for child in ended)

    def add(self, child_id: ChildId, *, is_quiet: bool = False) -> Child:
        step = child_id.step.partition("~")[0]
        log = Path(os.devnull) if is_quiet else self.premises.streams.log(self.attempt.lease, step)
        within = self._enclosures[_place(child_id)]
        child = self.children[child_id] = Child(self.folder / str(child_id), log, within, self.premises)
        child.on_gone = lambda: self.on_gone()
        child.supervisor.limit_log(self.premises.log_limit_bytes)
        return child

    def discard(self, child: Child) -> None:
        """It must have been cleared."""
        if self.children.get(child.id) is child:
            del self.children[child.id]
            child.discard()

    async def tidy(self, children: list[Child]) -> None:
        for child in children:
            await child.clear()
            self.discard(child)

    def adopt(self, *, after_reboot: bool) -> None:
        self.was_rebooted = after_reboot
        for folder in self.folder.glob("*/"):
            if folder.is_dir() and not (child := self.add(ChildId.parse(folder.name))).adopt(
                after_reboot=after_reboot
            ):
                self.discard(child)

    def detach(self) -> None:
        for child in self.children.values():
            child.detach()

    # Cores

    def pin(self, grants: Iterable[Grant], aside_cpus: str) -> None:
        self.grants, self._aside_cpus = {grant.part: grant for grant in grants}, aside_cpus
        for place in self._enclosures:
            children = [child for child in self.children.values() if _place(child.id) == place]
            if children and self._cpus(place):
                self._confine(place)
                for child in children:
                    if _slots(child) or self._lent_to_helpers(place):
                        child.enclosure.pin(self.cpus_of(child))
                    self.seat(child)

    def settle(self, child: Child, share: int | None) -> None:
        """Put a program that is about to start on its CPUs: all of its part's, or the least used of them."""
        cpus = self._cpus(_place(child.id))
        if not cpus:
            return
        if share and not child.id.is_aside:
            others = (each for each in self.leased if each.id.part == child.id.part and each is not child)
            taken = [slot for other in others if not other.is_gone.is_set() for slot in _slots(other)]
            slots = sorted(range(len(self._in_order(child))), key=taken.count)[:share]
            (child.folder / "slots").write_text(" ".join(map(str, slots)))
        if child.within.cgroup.cpuset:
            self._confine(_place(child.id))
        if share or not child.within.cgroup.cpuset or self._lent_to_helpers(_place(child.id)):
            child.enclosure.pin(self.cpus_of(child))
        if grant := self.grants.get(_place(child.id)):
            child.within.deny(
                [gpu.device for gpu in self._gpus if gpu.device and gpu.number not in grant.gpus]
            )
            if grant.helper_cpus:
                os.sched_setaffinity(child.supervisor.pid, parse_cpus(grant.helper_cpus))

    def seat(self, child: Child) -> None:
        """Put a guest's threads where they belong. Any change to its cpuset undoes that."""
        seating, seated = self._seating(_place(child.id)), child.seated
        if seating and seated is not None and (pid := child.pid):
            seating.apply(pid, seated, parse_cpus(self.cpus_of(child)))

    def room(self, share: int | None) -> Room:
        """In its first part, for a step that takes so many of its CPUs, or all."""
        if (first := self.shares.get(self.parts[0])) is None:
            return Room()
        part, seating = first.part, self._seating(first.number)
        huge_bytes = sum(each.huge_bytes for each in first.slices)
        return Room(
            min(share or part.cpus, part.cpus),
            seating.threads_per_core if seating and not share else 1,
            part.huge_bytes or part.memory_bytes,
            first.place.page_bytes if huge_bytes else 0,
        )

    def _seating(self, place: int) -> Seating | None:
        if place not in self.shares or place not in self.grants:
            return None
        return Seating(self.shares[place].part, self.grants[place], self._cores)

    def _lent_to_helpers(self, place: int) -> CpuSet:
        """A guest's helpers are threads of its own process, so its cpuset must have their CPUs too."""
        seating = self._seating(place)
        return parse_cpus(seating.grant.helper_cpus if seating and seating.part.runs_vms else "")

    def _confine(self, place: int) -> None:
        helpers, cpus = self._lent_to_helpers(place), self._cpus(place)
        self._enclosures[place].pin(format_cpus(parse_cpus(cpus) | helpers) if helpers else cpus)
        if place in self.grants:
            self._enclosures[place].bind(self.grants[place].nodes)

    def variables(self, child: Child) -> dict[str, str]:
        """What a program is told of its cores, memory and GPUs."""
        grant = self.grants.get(_place(child.id), Grant(child.id.part, ""))
        own = [gpu for gpu in self._gpus if gpu.number in grant.gpus]
        # CUDA counts only the GPUs that it can open.
        closed = [
            gpu.number for gpu in self._gpus if gpu.device and gpu not in own and child.within.cgroup.devices
        ]
        names = (gpu.uuid or str(gpu.number - sum(each < gpu.number for each in closed)) for gpu in own)
        pages = [str(size) for size, most in child.within.allowance.huge_bytes if most]
        # Left alone, CUDA numbers the fastest GPU first, while NVML and the settings go by the bus.
        order = {} if all(gpu.uuid for gpu in own) else {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return order | {
            "SUBLET_CPUS": self.cpus_of(child),
            "SUBLET_DEDICATED_CPUS": grant.dedicated,
            "SUBLET_NODES": grant.nodes,
            "SUBLET_PAGE_SIZE": "".join(pages),
            "CUDA_VISIBLE_DEVICES": ",".join(names),
        }

    def _in_order(self, child: Child) -> list[int]:
        """A mixed part's dedicated CPUs come first."""
        grant = self.grants.get(_place(child.id))
        own = parse_cpus(grant.dedicated if grant else "")
        return sorted(parse_cpus(self._cpus(_place(child.id))), key=lambda cpu: (cpu not in own, cpu))

    def cpus_of(self, child: Child) -> str:
        numbers = self._in_order(child)
        return format_cpus(frozenset([numbers[slot % len(numbers)] for slot in _slots(child)] or numbers))

    def _cpus(self, place: int) -> str:
        if place == _ASIDE:
            return self._aside_cpus
        return self.grants[place].cpus if place in self.grants else ""

    # Pausing and ending

    def freeze(self) -> None:
        """Each program is frozen before those that it needs, so none sees another go silent."""
        self.is_frozen = True
        for child in reversed(self.leased):
            child.is_frozen = True
            if not child.is_gone.is_set():
                child.enclosure.freeze()

    def thaw(self) -> None:
        self.is_frozen = False
        for child in self.leased:
            child.is_frozen = False
            if not child.is_gone.is_set():
                child.enclosure.thaw()
                child.on_ready()

    def kill(self) -> None:
        self.is_killed = True
        for child in self.leased:
            child.kill()

    async def clear(self, *, aside_too: bool) -> None:
        """Returns once no process and no cgroup is left."""
        self.kill()
        await asyncio.gather(
            *(each.clear() for each in (self.children.values() if aside_too else self.leased))
        )
        for place in self._enclosures if aside_too else self.parts:
            while not _is_removed(self._enclosures[place]):  # noqa: ASYNC110 (the kernel gives no event for this)
                await asyncio.sleep(_REMOVE_RETRY_S)

    @property
    def needs_memory_checks(self) -> bool:
        return any(enclosure.needs_memory_checks for enclosure in self._enclosures.values())

    def is_over_memory(self) -> bool:
        return any(each.needs_memory_checks and each.is_over_memory() for each in self._enclosures.values())

    def _descendants(self, place: int) -> list[int]:
        living = (child for child in self.children.values() if not child.is_gone.is_set())
        return [pid for child in living if _place(child.id) == place for pid in child.descendants()]


def _place(child: ChildId) -> int:
    return _ASIDE if child.is_aside else child.part


def _slots(child: Child) -> list[int]:
    """A step's share is kept as positions among its part's CPUs, since which CPUs those are can change."""
    try:
        return [int(slot) for slot in (child.folder / "slots").read_text().split()]
    except FileNotFoundError:
        return []


def _is_removed(enclosure: Enclosure) -> bool:
    with suppress(OSError):
        if enclosure.remove():
            return True
        enclosure.kill()
    return False
