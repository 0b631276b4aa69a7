"""The earliest plan for one queued lease, around all that is claimed. Nothing here changes the ledger."""

from sublet.model.plan import Interval, Plan, Runs
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.ledger import Placement, earliest, free_until


def first_plan(calendar: Calendar, entry: Entry, after: int) -> Plan:
    """The plan that starts soonest. Work that can be frozen may start in a gap too short for it."""
    demand = entry.demand
    if not entry.freezes:
        start, placement = demand.earliest(after, entry.work_ms)
        return Plan(placement.cells, ((start, start + entry.work_ms),))
    while True:
        after, _ = demand.earliest(after, min(entry.work_ms, calendar.policy.min_run_ms))
        if plan := plan_from(calendar, entry, after):
            return plan
        after = demand.next_change(after)


def plan_from(calendar: Calendar, entry: Entry, start: int) -> Plan | None:
    """The plan that starts at this very instant and ends soonest, if there is one."""
    for placement in entry.demand.fitting(start, start + entry.work_ms):
        return Plan(placement.cells, ((start, start + entry.work_ms),))
    if not entry.freezes:
        return None
    plans = []
    for placement in entry.demand.fitting(start, start + min(entry.work_ms, calendar.policy.min_run_ms)):
        plan = Plan(placement.cells, _in_gaps(calendar, placement, start, entry.work_ms, running=True))
        if free_until(placement.kept, start, plan.end_ms) == plan.end_ms:
            plans.append(plan)
    return min(plans, key=lambda plan: plan.end_ms, default=None)


def continuation(calendar: Calendar, entry: Entry, plan: Plan, since: int, work_ms: int) -> Plan:
    """A started lease's plan up to `since`, and then this much work as early as its cores are free.

    The lease's own claims must be lifted. What else it needs is left for `fits` to check.
    """
    placement = entry.demand.at(plan.cells)
    after = max(since, plan.paused_until_ms)
    run = plan.run_at(since)
    running = after == since and run is not None and (run[0] < since or since == calendar.now)
    if entry.freezes:
        runs = _in_gaps(calendar, placement, after, work_ms, running=running)
    else:
        start = after if running or not work_ms else earliest(placement.cores, after, work_ms)
        runs = ((start, start + work_ms),)
    return plan.continued(since, runs)._replace(cut_ms=0)


def until_evicted(entry: Entry, plan: Plan, since: int) -> Plan:
    """The plan, cut short where it first lacks room."""
    end = first_conflict(entry, plan, since)
    return plan._replace(runs=plan.runs_before(end), cut_ms=plan.left_ms(end))


def fits(entry: Entry, plan: Plan, since: int) -> bool:
    return first_conflict(entry, plan, since) >= plan.end_ms


def first_conflict(entry: Entry, plan: Plan, since: int) -> int:
    """The first instant from `since` on at which the plan lacks room, or else its end."""
    placement = entry.demand.at(plan.cells)
    limit = plan.end_ms
    if since >= limit:
        return limit
    limit = free_until(placement.kept, max(since, plan.start_ms), limit)
    for start, end in plan.runs:
        start, end = max(start, since), min(end, limit)
        if start < end and (blocked := free_until(placement.cores, start, end)) < end:
            return blocked
    return limit


def _in_gaps(calendar: Calendar, placement: Placement, after: int, work_ms: int, *, running: bool) -> Runs:
    """Runs in each gap that is worth a thaw. Work that is running goes on for as long as it can."""
    runs: list[Interval] = []
    while work_ms:
        if not running:
            after = earliest(placement.cores, after, min(work_ms, calendar.policy.min_run_ms))
        end = free_until(placement.cores, after, after + work_ms)
        if end > after:
            runs.append((after, end))
        work_ms -= end - after
        after, running = end, False
    return tuple(runs)
