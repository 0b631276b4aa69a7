"""A planner with a clock, for tests that read as stories. Times are counted from 0."""

from dataclasses import replace
from itertools import count

from sublet.model.host import Cell, Host
from sublet.model.lease import OnPreempt, Request
from sublet.model.policy import EASY, Policy
from sublet.model.shape import GPU, Part, Shape
from sublet.model.term import Grace, Kind, Term
from sublet.model.units import GIB
from sublet.planner import Planner


def host(cores=4, *, name="h1", memory=64 * GIB, gpus=0, labels=(), **cell):
    return Host(name, (Cell(cores, memory_bytes=memory, **cell),), ((GPU, gpus),), labels)


def shape(cpus=1, *, dedicated=False, memory=0, gpus=0, parts=1, **where):
    return Shape((Part(cpus, dedicated, memory, ((GPU, gpus),) if gpus else ()),) * parts, **where)


class Bench:
    def __init__(self, *hosts, backfill=EASY, min_run_ms=1):
        self.planner = Planner(hosts or [host()], Policy(backfill, min_run_ms))
        self.now = 0
        self.plans = {}
        self.history = {}
        self.requests = {}
        self._ids = count(1)

    def queue(self, duration, wanted, on_preempt="freeze", grace=0):
        return self._submit(wanted, Term(Kind.QUEUED, duration, None, Grace(grace)), on_preempt)

    def book(self, start, duration, wanted, **more):
        return self._submit(wanted, Term(Kind.AT, duration, start), "never", **more)

    def _submit(self, wanted, term, on_preempt, **more):
        lease = next(self._ids)
        self.do("submit", Request(lease, wanted, term, OnPreempt(on_preempt), **more))
        return lease

    def do(self, verb, *arguments, **options):
        try:
            getattr(self.planner, verb)(*arguments, **options)
            self._note(verb, *arguments)
        finally:
            self.advance()

    def _note(self, verb, subject, *more):
        if verb == "release":
            self.plans.pop(subject, None)
        elif verb == "submit":
            self.requests[subject.id] = subject
        elif verb == "resize":
            request = self.requests[subject]
            self.requests[subject] = replace(request, term=replace(request.term, duration_ms=more[0]))

    def advance(self):
        """As a host would, it ends each lease whose plan is over. Every lease uses all of its plan."""
        while True:
            for lease, plan in list(self.plans.items()):
                if plan.end_ms <= self.now:
                    self.planner.release(lease)
                    if plan.cut_ms:
                        self.planner.requeue(self.requests[lease])
                    del self.plans[lease]
            decisions = dict(self.planner.advance())
            if not decisions:
                return
            self.plans |= decisions
            self.history |= decisions

    def runs(self, lease):
        """Its latest plan, even if it has ended, or None while it waits."""
        return list(self.history[lease].runs) if lease in self.history else None

    def go_to(self, instant):
        while self.now < instant:
            self.now = min(self.planner.next_wake_ms() or instant, instant)
            self.planner.at(self.now)
            self.advance()
