"""The controller's memory: the hosts, the live leases and the planner that holds their claims."""

from collections import defaultdict
from dataclasses import replace

from sublet.model.errors import NotFound, SubletError
from sublet.model.host import Host
from sublet.model.lease import Lease, State
from sublet.model.records import HostRecord, Snapshot
from sublet.planner import Planner
from sublet.server.control.rules import Rules
from sublet.stack import transitions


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

    def finish(self, lease: Lease, state: State, reason: str | None, ended_ms: int | None = None) -> None:
        self.planner.release(lease.id)
        self._close(lease, state, reason, ended_ms or self.now)

    def start_again(self, lease: Lease, reason: str | None) -> None:
        """Queued work gets its old place in the queue, and a booking what is left of its term."""
        fresh = replace(lease, sent=False, grants=(), started_ms=None, exit_code=None, reason=reason)
        fresh = replace(fresh, stack=transitions.rewound(lease.stack))
        if lease.term.is_booking:
            self.put(fresh.became(State.PLANNED))
        else:
            self.planner.requeue(lease.id)
            self.put(replace(fresh.became(State.QUEUED), plan=None))

    def register(self, record: HostRecord) -> None:
        old = self.records.get(record.host.name)
        if record != old:
            self.records[record.host.name] = self.changed_hosts[record.host.name] = record
        if old is None or record.host != old.host:
            self._plan_afresh()

    def _close(self, lease: Lease, state: State, reason: str | None, ended_ms: int) -> None:
        stack = transitions.taken_down(lease.stack, failed=state is State.FAILED)
        self.put(replace(lease.became(state), stack=stack, sent=False, reason=reason, ended_ms=ended_ms))

    def _plan_afresh(self) -> None:
        """What has started comes first, then bookings in the order of their promises, then the queue."""
        self.planner = Planner(self.hosts, self.rules.policy)
        self.planner.at(self.now)

        def rank(lease: Lease) -> tuple[bool, bool, int]:
            return lease.plan is None, lease.plan is not None and lease.plan.start_ms > self.now, lease.id

        for lease in sorted(self.leases.values(), key=rank):
            try:
                if lease.plan is None:
                    self.planner.submit(lease.request)
                else:
                    self.planner.restore(lease.request, lease.plan)
            except SubletError as error:
                self._close(lease, State.FAILED, f"Its host has changed. {error.message}", self.now)


def _hosts_holding(lease: Lease | None) -> set[str]:
    return set(lease.plan.hosts) if lease and lease.sent and lease.plan else set()
