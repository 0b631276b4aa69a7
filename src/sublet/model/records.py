"""What the controller hands to the store, and gets back from it."""

from dataclasses import dataclass
from typing import NamedTuple

from sublet.model.host import Host
from sublet.model.lease import Lease


@dataclass(frozen=True, slots=True)
class HostRecord:
    host: Host
    boot_id: str


class Key(NamedTuple):
    """A client's idempotency key, with a digest of the request that it came with."""

    owner: str
    text: str
    fingerprint: str


class Receipt(NamedTuple):
    """Proof that a request took effect, committed with that effect."""

    key: Key
    lease: int
    step: str | None
    issued_ms: int


@dataclass(frozen=True, slots=True)
class Changes:
    """One transaction."""

    leases: tuple[Lease, ...] = ()
    hosts: tuple[HostRecord, ...] = ()
    receipts: tuple[Receipt, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.leases or self.hosts or self.receipts)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """All that a controller is rebuilt from."""

    live_leases: tuple[Lease, ...] = ()
    hosts: tuple[HostRecord, ...] = ()
    last_id: int = 0
