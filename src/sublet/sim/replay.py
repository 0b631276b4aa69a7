"""The simulated clock and host. The host follows each plan, and ends a job when its real work is done."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

from sublet.model.host import Cell, Host
from sublet.model.lease import OnPreempt, Request
from sublet.model.plan import Plan, Runs
from sublet.model.policy import Policy
from sublet.model.shape import Part, Shape
from sublet.model.term import Kind, Term
from sublet.planner import Planner
from sublet.planner.alarms import Alarms
from sublet.planner.timeline import FOREVER
from sublet.sim.trace import Job, Trace

HOST = "1"
_PROGRESS_EVERY = 1000


class Outcome(NamedTuple):
    """When a job ran. It was frozen between its runs."""

    job: Job
    runs: Runs


def replay(
    trace: Trace, policy: Policy, on_preempt: OnPreempt, progress: Callable[[int], None] = lambda _: None
) -> list[Outcome]:
    """Each job's outcome, in order of arrival. `progress` is told now and then how many have arrived."""
    jobs = trace.jobs
    planner = Planner([Host(HOST, (Cell(trace.cpus),))], policy)
    requests = _requests(jobs, on_preempt)
    arrivals = [job.arrival_ms for job in jobs] + [FOREVER]
    runs: list[Runs] = [()] * len(jobs)
    ends = Alarms()
    arrived = 0
    while (now := min(arrivals[arrived], ends.next_ms(), planner.next_wake_ms() or FOREVER)) < FOREVER:
        planner.at(now)
        for lease in ends.pop_due(now):
            planner.release(lease)
        while arrivals[arrived] == now:
            planner.submit(next(requests))
            arrived += 1
            if arrived % _PROGRESS_EVERY == 0:
                progress(arrived)
        for lease, plan in planner.advance():
            runs[lease] = _worked(plan, jobs[lease].run_ms)
            ends.set(lease, runs[lease][-1][1])
    return list(map(Outcome, jobs, runs))


def _requests(jobs: list[Job], on_preempt: OnPreempt) -> Iterator[Request]:
    shape = cache(lambda cpus: Shape((Part(cpus),)))
    term = cache(lambda duration_ms: Term(Kind.QUEUED, duration_ms))
    for lease, job in enumerate(jobs):
        yield Request(lease, shape(job.cpus), term(job.requested_ms), on_preempt, job.owner)


def _worked(plan: Plan, work_ms: int) -> Runs:
    """The part of a plan that it takes to do this much work."""
    for index, (start, end) in enumerate(plan.runs):
        if end - start >= work_ms:
            return (*plan.runs[:index], (start, start + work_ms))
        work_ms -= end - start
    raise AssertionError("a job never runs for longer than it requested, and only a booking evicts it")
