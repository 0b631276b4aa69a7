"""The hosts that a `sublet.toml` describes, for a replay that has no machines to look at."""

from pathlib import Path

from sublet.model.errors import BadInput
from sublet.model.host import Cell, Host
from sublet.model.policy import Policy
from sublet.model.units import SIZE_MAX_BYTES
from sublet.server.settings import HOSTS_MAX, HostTable, read_settings


def read_site(path: Path) -> tuple[tuple[Host, ...], Policy]:
    """The hosts, and the pool's quotas, counters and rates."""
    settings = read_settings(path)
    if sum(table.count or 1 for table in settings.hosts.values()) > HOSTS_MAX:
        raise BadInput(f"{path} describes more than {HOSTS_MAX:,} hosts.")
    hosts: dict[str, Host] = {}
    for key, own in settings.hosts.items():
        for name in own.names(key):
            if name in hosts:
                raise BadInput(f"{path} describes the host {name} twice. Rename [hosts.{key}].")
            hosts[name] = _host(path, f"hosts.{key}", name, settings.merged(own))
    return tuple(hosts.values()) or (_host(path, "host", "1", settings.host),), settings.limits


def _host(path: Path, key: str, name: str, table: HostTable) -> Host:
    """Memory that is not stated never runs short."""
    if table.cpus is None:
        raise BadInput(f"{path}: [{key}] does not say how large the host is. Add a line such as cpus = 16.")
    cpus = table.cpus if isinstance(table.cpus, int) else len(table.cpus)
    cell = Cell(cpus, memory_bytes=table.memory or SIZE_MAX_BYTES)
    return Host(name, (cell,), table.all_counters, tuple(sorted(table.labels.items())))
