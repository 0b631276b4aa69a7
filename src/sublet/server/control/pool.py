"""The controller's memory: the hosts, the live leases and the planner that holds their claims."""

from collections import defaultdict
from dataclasses import replace

from sublet.model.errors import NotFound, SubletError
from sublet.model.host import Host
from sublet.model.lease import Cause, Ending, Lease, OnPreempt, State
from sublet.model.records import Changes, HostRecord, Receipt, Series, Snapshot
from sublet.model.units import DAY
from sublet.planner import Planner
from sublet.planner.alarms import Alarms
from sublet.planner.usage import Usage
from sublet.server.control.losses import Loss
from sublet.server.control.rules import Rules
from sublet.server.control.shapes import whole_hosts

HELD_AHEAD_MS = 60 * DAY
"""How far ahead an endless series is booked."""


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
        self.followers: dict[int, set[int]] = {}
        self.stirred: set[int] = set()
        """Leases that have changed since their followers last looked."""
        self.series: dict[int, Series] = {}
        self.series_alarms = Alarms()
        self.past: dict[int, Lease] = {}
        """The finished leases that this round's calls name."""
        self.changed: dict[int, Lease] = {}
        self._changed_hosts: dict[str, HostRecord] = {}
        self._changed_series: dict[int, Series | None] = {}
        self._replanned: list[int] = []
        self._usage = Usage(rules.policy.half_life_ms, snapshot.usage)
        self.stack_wakes: dict[int, int | None] = {}
        """For each lease whose stack has been driven in this round, when that is next due."""
        self.stale_hosts: set[str] = set()
        """Those whose desired state may have changed."""
        for lease in snapshot.live_leases:
            self.put(lease)
        for series in snapshot.series:
            self.put_series(series.template.id, series)
        self.take_changes()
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

    def find(self, lease: int) -> Lease:
        """It may have ended in this round, or be one that a call names."""
        return self.changed.get(lease) or self.past.get(lease) or self.get(lease)

    def take_changes(self, receipts: tuple[Receipt, ...] = ()) -> Changes:
        leases, hosts = tuple(self.changed.values()), tuple(self._changed_hosts.values())
        series, usage = tuple(self._changed_series.items()), tuple(self._usage.changed.values())
        self.changed, self._changed_hosts, self._changed_series, self._usage.changed = {}, {}, {}, {}
        self.past = {}
        return Changes(leases, hosts, receipts, series, usage)

    def put_series(self, series: int, record: Series | None) -> None:
        self._changed_series[series] = record
        self.series_alarms.set(series, record.next_ms - HELD_AHEAD_MS if record else None)
        if record is None:
            del self.series[series]
        else:
            self.series[series] = record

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
        if lease.id in self.followers:
            self.stirred.add(lease.id)
        self._follow(
            lease.id, set(old.leaders if old else ()), set(() if lease.state.is_final else lease.leaders)
        )

    def _follow(self, lease: int, old: set[int], new: set[int]) -> None:
        for leader in new - old:
            self.followers.setdefault(leader, set()).add(lease)
        for leader in old - new:
            self.followers[leader].remove(lease)
            if not self.followers[leader]:
                del self.followers[leader]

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
            self.records[record.host.name] = self._changed_hosts[record.host.name] = record
        if old is None or record.host != old.host:
            self._plan_afresh(Loss.between(old.host if old else record.host, record.host))
            self._replanned = list(self.leases)

    def take_replanned(self) -> list[int]:
        """Those whose plan a change of host may have touched."""
        replanned, self._replanned = self._replanned, []
        return replanned

    def _plan_afresh(self, loss: Loss | None = None) -> None:
        """What has started comes first, then bookings in the order of their promises, then the queue.

        Among equals, those that a host's loss has struck come last, so that they push nobody else out.
        """
        has_host_changed = loss is not None
        self.planner = Planner(self.hosts, self.rules.policy, self._usage)
        self.planner.at(self.now)

        def rank(lease: Lease) -> tuple[bool, bool, bool, bool, int, int]:
            is_unstarted = lease.plan is not None and lease.plan.start_ms > self.now
            can_give_way = not (
                is_unstarted or lease.term.is_fixed or lease.request.on_preempt is OnPreempt.NEVER
            )
            return (
                lease.plan is None,
                is_unstarted,
                can_give_way and lease.plan is not None,
                lease.plan is not None and lease.request.within is not None,
                loss.harm_to(lease) if loss else 0,
                lease.id,
            )

        for lease in sorted((each for each in self.leases.values() if each.has_claims), key=rank):
            if has_host_changed and lease.request.is_maintenance:
                self.put(lease := self._covering_its_hosts(lease))
            try:
                if lease.plan is None and lease.attempt:
                    self.planner.requeue(lease.request)
                elif lease.plan is None:
                    self.planner.submit(replace(lease.request, max_price=None))
                else:
                    self.planner.restore(
                        lease.request, lease.plan, is_sent=lease.sent, has_host_changed=has_host_changed
                    )
            except SubletError as error:
                self._evict(lease, f"The pool has changed. {error.message}")

    def _covering_its_hosts(self, window: Lease) -> Lease:
        assert window.plan is not None
        old, names = window.request.shape, window.plan.hosts
        shape = whole_hosts([self.records[name].host for name in names], old.host, ())
        plan = window.plan._replace(cells=shape.cells or window.plan.cells)
        return replace(window, request=replace(window.request, shape=shape), plan=plan)

    def _evict(self, lease: Lease, reason: str) -> None:
        """One that its host has been given must still be taken down there."""
        if not lease.sent:
            self.close(lease, State.FAILED, reason, self.now)
            return
        is_over_anyway = lease.request.within is not None and lease.ending
        ending = lease.ending if is_over_anyway else Ending(Cause.ERROR, self.now, self.now, detail=reason)
        self.put(replace(lease, has_claims=False, ending=ending))


def _hosts_holding(lease: Lease | None) -> set[str]:
    return set(lease.plan.hosts) if lease and lease.sent and lease.plan else set()
