"""The live leases with their plans. Every change to the ledger goes through here, so it can be undone."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial

from sublet.model.host import CellId, Host
from sublet.model.lease import OnPreempt, Request
from sublet.model.plan import Plan
from sublet.model.policy import Policy
from sublet.model.shape import Part
from sublet.model.term import Term
from sublet.model.units import MIB
from sublet.planner.demand import Demand
from sublet.planner.ledger import Draws, Ledger, Placement, take

_SHAPES_REMEMBERED = 4096
_LEAD_MEMORY_BYTES = 256 * MIB


class Entry:
    """A lease on the calendar. While it is `waiting`, a plan that it has is only a hold."""

    __slots__ = ("decided", "demand", "freezes", "id", "is_booking", "plan", "request", "waiting", "work_ms")

    def __init__(self, request: Request, demand: Demand) -> None:
        self.id = request.id
        self.request = request
        self.demand = demand
        self.work_ms = request.term.claimed_ms
        self.is_booking = request.term.is_booking
        self.waiting = not self.is_booking
        self.freezes = self.waiting and request.on_preempt is OnPreempt.FREEZE
        self.plan: Plan | None = None
        self.decided: Plan | None = None
        """The plan as the planner's caller last heard it."""

    @property
    def planned(self) -> Plan:
        assert self.plan is not None
        return self.plan

    @property
    def placement(self) -> Placement:
        return self.demand.at(self.planned.cells)

    def set_term(self, term: Term) -> None:
        self.request = replace(self.request, term=term)
        self.work_ms = term.claimed_ms

    def lead(self, ledger: Ledger, cells: tuple[CellId, ...]) -> Draws:
        """What a booking claims, beside its first part, for the steps that run ahead of its start."""
        memory = min(self.request.shape.parts[0].memory_bytes, _LEAD_MEMORY_BYTES)
        return ledger.place(Part(memory_bytes=memory), cells[0]).kept

    def is_stopping(self, now: int) -> bool:
        """Whether TERM is due already. From then on its claim is firm."""
        return self.planned.stop_ms(self.request.term.grace_ms) <= now


class Trial:
    """Changes that are undone unless they are kept."""

    kept = False

    def keep(self) -> None:
        self.kept = True


class Calendar:
    def __init__(self, hosts: Iterable[Host], policy: Policy) -> None:
        self.now = 0
        self.policy = policy
        self.ledger = Ledger(hosts)
        self.demand = lru_cache(_SHAPES_REMEMBERED)(partial(Demand, ledger=self.ledger))
        self.entries: dict[int, Entry] = {}
        self.holds: dict[int, Entry] = {}
        self.pausable: dict[int, Entry] = {}
        """Started work that a booking may freeze or requeue."""
        self.interrupted: dict[int, Entry] = {}
        """Started work that has had a pause or an eviction planned."""
        self.changed: dict[int, Entry] = {}
        self._undo: list[tuple[Entry, Plan | None]] | None = None

    def assign(self, entry: Entry, plan: Plan | None) -> None:
        """Replace the entry's claims with those of a plan. The caller has checked that they fit."""
        old = entry.plan
        if self._undo is not None:
            self._undo.append((entry, old))
        if old is not None:
            self._claim(entry, old, -1)
        entry.plan = plan
        if plan is not None:
            self._claim(entry, plan, +1)
        if not entry.waiting:
            self._index(entry)
        elif plan is None:
            self.holds.pop(entry.id, None)
        else:
            self.holds[entry.id] = entry

    def start(self, entry: Entry) -> None:
        """Turn the entry's hold into its plan."""
        del self.holds[entry.id]
        entry.waiting = False
        self._index(entry)

    def remove(self, entry: Entry) -> None:
        plan = entry.plan
        if plan is not None:
            self.assign(entry, None)
            for resource, _ in entry.demand.at(plan.cells).draws:
                resource.forget(self.now)
        self.changed.pop(entry.id, None)
        del self.entries[entry.id]

    def _claim(self, entry: Entry, plan: Plan, sign: int) -> None:
        """Only the future is counted. A booking keeps its cores even while its owner pauses it."""
        now, runs = self.now, plan.runs
        placement = entry.demand.at(plan.cells)
        start, end = runs[0][0], runs[-1][1]
        if entry.request.ahead_ms:
            take(entry.lead(self.ledger, plan.cells), max(start - entry.request.ahead_ms, now), start, sign)
        if start < now:
            start = now
        if len(runs) == 1 or entry.is_booking:
            take(placement.draws, start, end, sign)
        else:
            take(placement.kept, start, end, sign)
            for start, end in runs:
                take(placement.cores, max(start, now), end, sign)

    def _index(self, entry: Entry) -> None:
        self.changed[entry.id] = entry
        plan = entry.plan
        if plan is None:
            self.pausable.pop(entry.id, None)
            self.interrupted.pop(entry.id, None)
        elif not entry.is_booking:
            if entry.request.on_preempt is not OnPreempt.NEVER:
                self.pausable[entry.id] = entry
            if plan.cut_ms or len(plan.runs) > 1:
                self.interrupted[entry.id] = entry

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        outer = self._undo
        undo: list[tuple[Entry, Plan | None]] = []
        self._undo, trial = undo, Trial()
        try:
            yield trial
        finally:
            self._undo = None
            if not trial.kept:
                for entry, plan in reversed(undo):
                    self.assign(entry, plan)
            elif outer is not None:
                outer += undo
            self._undo = outer
