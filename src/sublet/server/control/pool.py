"""The controller's memory: the hosts, the live leases and the planner that holds their claims."""

from collections import defaultdict
from dataclasses import replace

from sublet.model.errors import NotFound, SubletError
from sublet.model.host import Host
from sublet.model.lease import Cause, Ending, Lease, State
from sublet.model.records import HostRecord, Snapshot
from sublet.planner import Planner
from sublet.server.control.rules import Rules


class Pool:
    """Finished leases are in the store alone. Everything here can be rebuilt from a snapshot of it."""

    def __init__(self, rules: Rules, snapshot: Snapshot, now: int) -> None:
        self.rules = rules
        self.now = self.up_since_ms = now
        self.last_id = snapshot.last_id
        self.records = {record.host.name: record for record in snapshot.hosts}
        self.leases: dict[int, Lease] = {}
        self.sent: defaultdict[str, dict[int, Lease]] = defaultdict(dict)
        """For each host, the leases whose current attempt it has been given."""
        self.changed: dict[int, Lease] = {}
        self.changed_hosts: dict[str, HostRecord] = {}
        self.stack_wakes: dict[int, int | None] = {}
        """For each lease whose stack has been driven in this round, when that is next due."""
        self.stale_hosts: set[str] = set()
        """Those whose desired state may have changed."""
        for lease in snapshot.live_leases:
            self.put(lease)
        self.changed.clear()
        self._plan_afresh()

    @property
    def hosts(self) -> list[Host]:
        return [record.host for record in self.records.values()]

    def at(self, now: int) -> None:
        """Time never runs backwards here, even if the clock does."""
        self.now = max(self.now, now)
        self.planner.at(self.now)

    def get(self, lease: int) -> Lease:
        if lease not in self.leases:
            raise NotFound.of_lease(lease)
        return self.leases[lease]

    def put(self, lease: Lease) -> None:
        old = self.leases.get(lease.id)
        if lease == old:
            return
        for host in _hosts_holding(old):
            del self.sent[host][lease.id]
        for host in _hosts_holding(lease):
            self.sent[host][lease.id] = lease
        self.stale_hosts |= _hosts_holding(old) | _hosts_holding(lease)
        self.changed[lease.id] = self.leases[lease.id] = lease
        if lease.state.is_final:
            del self.leases[lease.id]

    def close(self, lease: Lease, state: State, reason: str | None, ended_ms: int) -> None:
        """Environments may hold secrets, so they are erased."""
        lease = self.without_claims(lease)
        steps = tuple(replace(step, caller=None) if step.caller else step for step in lease.stack.steps)
        stack = replace(lease.stack, steps=steps, caller=replace(lease.stack.caller, environment={}))
        self.put(replace(lease.became(state), stack=stack, sent=False, reason=reason, ended_ms=ended_ms))

    def without_claims(self, lease: Lease) -> Lease:
        if lease.id in self.planner:
            self.planner.release(lease.id)
        return replace(lease, has_claims=False)

    def register(self, record: HostRecord) -> None:
        old = self.records.get(record.host.name)
        if record != old:
            self.records[record.host.name] = self.changed_hosts[record.host.name] = record
        if old is None or record.host != old.host:
            self._plan_afresh()

    def _plan_afresh(self) -> None:
        """What has started comes first, then bookings in the order of their promises, then the queue."""
        self.planner = Planner(self.hosts, self.rules.policy)
        self.planner.at(self.now)

        def rank(lease: Lease) -> tuple[bool, bool, int]:
            return lease.plan is None, lease.plan is not None and lease.plan.start_ms > self.now, lease.id

        for lease in sorted((each for each in self.leases.values() if each.has_claims), key=rank):
            try:
                if lease.plan is None:
                    self.planner.submit(lease.request)
                else:
                    self.planner.restore(lease.request, lease.plan)
            except SubletError as error:
                self._evict(lease, f"Its host has changed. {error.message}")

    def _evict(self, lease: Lease, reason: str) -> None:
        """One that its host has been given must still be taken down there."""
        if not lease.sent:
            self.close(lease, State.FAILED, reason, self.now)
            return
        ending = Ending(Cause.ERROR, self.now, self.now, detail=reason)
        self.put(replace(lease, has_claims=False, ending=ending))


def _hosts_holding(lease: Lease | None) -> set[str]:
    return set(lease.plan.hosts) if lease and lease.sent and lease.plan else set()
