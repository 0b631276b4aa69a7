"""The host inside a personal server: this machine, as the settings describe it."""

from sublet.host import machine
from sublet.host.cgroups import Roots, find_roots
from sublet.host.logic.cores import Machine
from sublet.server.settings import HostTable


def this_machine(settings: HostTable, name: str) -> Machine:
    labels = tuple(sorted(settings.labels.items()))
    return machine.describe(name, settings.cpus, settings.memory, settings.all_counters, labels)


def cgroups_for(settings: HostTable) -> Roots:
    return Roots() if settings.confinement == "fallback" else find_roots(settings.cgroup)
