"""Why a request is refused, and why and until when a lease waits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sublet.model.errors import BadInput, quoted
from sublet.model.host import Host
from sublet.model.lease import OnPreempt
from sublet.model.plan import Interval, Plan
from sublet.model.shape import GPU, Part, Shape
from sublet.model.times import stamp
from sublet.model.units import counted, format_duration, format_size
from sublet.planner.admission import Admission
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.demand import suits
from sublet.planner.fit import first_plan
from sublet.planner.holds import lift_holds
from sublet.planner.ledger import CPUS, Draws, Resource
from sublet.planner.pauses import give_way

FORECAST_DEPTH = 100
_NAMED_MAX = 3


@dataclass(frozen=True, slots=True)
class Forecast:
    """Why a lease is not running, and who is in its way."""

    reason: str
    blockers: tuple[int, ...] = ()


def impossible(shape: Shape, hosts: Sequence[Host]) -> BadInput:
    """Why no calendar could ever hold a shape."""
    suited = [host for host in hosts if suits(host, shape)]
    names = [host.name for host in hosts]
    if shape.host is not None and shape.host not in names:
        cause = f"There is no host {quoted(shape.host)}. The pool has {listed(names) or 'none'}."
    elif not suited:
        labels = listed([f"{key}={value}" for key, value in shape.labels])
        cause = f"No such host has the label {labels}. See `sublet hosts`." if labels else "There is no host."
    elif excess := next(filter(None, (_excess(part, suited) for part in shape.parts)), None):
        cause = excess
    elif not shape.pack and len(shape.parts) > len(suited):
        cause = (
            f"{len(shape.parts)} parts need a host each, and the pool has {len(suited)}. "
            "Add --pack to let them share one."
        )
    else:
        cause = "The pool cannot hold all of this at once, even when it is empty. Ask for less."
    return BadInput(cause, code="impossible")


def _excess(part: Part, hosts: Sequence[Host]) -> str | None:
    cpus = max(cell.cpus for host in hosts for cell in host.cells)
    memory = max(cell.memory_bytes for host in hosts for cell in host.cells)
    if part.cpus > cpus:
        return f"No host has {part.cpus:,} CPUs. The most is {cpus}, so lower -c."
    if part.memory_bytes > memory:
        asked, most = format_size(part.memory_bytes), format_size(memory)
        return f"No host has {asked} of memory. The most is {most}, so lower --mem."
    for name, count in part.counters:
        largest = max(dict(host.counters).get(name, 0) for host in hosts)
        if count > largest:
            noun, way_out = ("GPU", ", so lower -G or set host.gpus") if name == GPU else (name, "")
            return f"No host has {counted(count, noun)}. The most is {largest}{way_out}."
    return None


def refusal(calendar: Calendar, admission: Admission, only: Draws | None = None) -> str:
    """What stands in the way of a booking that was not admitted."""
    victim = admission.stranded
    if victim is not None and not victim.freezes and not victim.planned.run_at(admission.start - 1):
        return f"{victim.request} is paused by its owner, and keeps its memory and GPUs"
    if victim is not None and not victim.freezes:
        grace = format_duration(victim.request.term.grace_ms)
        return f"{victim.request} needs {grace} to stop before it is requeued"
    if victim is not None:
        return (
            f"{victim.request} could not be frozen, as its memory or GPUs are needed before it would finish"
        )
    window = (admission.start, admission.end)
    with calendar.trial():
        lift_holds(calendar)
        for entry in admission.in_the_way():
            give_way(calendar, entry, admission.start)
        fitting = list(admission.entry.demand.fitting(*window))
        if fitting and not only:
            leads = [admission.entry.lead(calendar.ledger, each.cells) for each in fitting]
            cause = obstacles(calendar, leads, admission.lead_window).reason
            return f"its steps that run ahead need memory, and {cause}"
        needs = [only] if only else [each.draws for each in admission.entry.demand.shortages(*window)]
        return obstacles(calendar, needs, window).reason


def obstacles(calendar: Calendar, needs: Iterable[Draws], window: Interval) -> Forecast:
    """Who holds each thing that is needed, at the first instant in a window when it is lacking."""
    start, end = window
    lacking = {each: each.free_until(amount, start, end) for draws in needs for each, amount in draws}
    short = {resource: instant for resource, instant in lacking.items() if instant < end}
    holders = {entry: held for entry in calendar.entries.values() if (held := _held(entry, short))}
    if not holders:
        return Forecast("a lease that has ended is still being cleared away")
    first = sorted(holders, key=lambda entry: (entry.waiting, entry.planned.start_ms, entry.id))
    clauses = [_holding(entry, holders[entry]) for entry in first[:_NAMED_MAX]]
    if len(first) > _NAMED_MAX:
        clauses.append(f"and {len(first) - _NAMED_MAX} more")
    return Forecast("; ".join(clauses), tuple(entry.id for entry in first))


def _held(entry: Entry, short: dict[Resource, int]) -> set[Resource]:
    plan = entry.plan
    if plan is None:
        return set()
    placement = entry.placement
    span = ((plan.start_ms, plan.end_ms),)
    with_lead = ((plan.start_ms - entry.request.ahead_ms, plan.end_ms),)
    claims = ((placement.kept, with_lead), (placement.cores, span if entry.is_booking else plan.runs))
    return {
        resource
        for draws, runs in claims
        for resource, _ in draws
        if resource in short and any(start <= short[resource] < end for start, end in runs)
    }


def _holding(entry: Entry, resources: set[Resource]) -> str:
    plan, names = entry.planned, sorted({resource.name for resource in resources})
    what = listed(names)
    if entry.waiting:
        return f"{entry.request} is ahead in the queue for the {what}"
    if entry.is_booking:
        return f"{entry.request} has booked the {what} from {stamp(plan.start_ms)} to {stamp(plan.end_ms)}"
    holds = f"{entry.request} holds the {what} until {stamp(plan.end_ms)}"
    if entry.freezes and CPUS not in names:
        return f"{holds}, even while frozen"
    if entry.request.on_preempt is OnPreempt.NEVER:
        return f"{holds}, and may not be paused"
    return holds


def estimates(calendar: Calendar, waiting: Iterable[Entry]) -> dict[int, Plan]:
    """When leases would start if each had a hold and all work ran to its limit."""
    plans = {}
    in_order = calendar.policy.backfill.depth == 0
    after = calendar.now
    with calendar.trial():
        for entry in waiting:
            if entry.plan is None:
                calendar.assign(entry, first_plan(calendar, entry, after))
            plans[entry.id] = entry.planned
            if in_order:
                after = max(after, entry.planned.start_ms)
    return plans


def waiting(calendar: Calendar, entry: Entry, head: Entry) -> Forecast:
    """Why a queued lease cannot start now. `head` is the first in the queue."""
    if calendar.policy.backfill.depth == 0 and entry is not head:
        return Forecast(f"{head.request} is ahead in the queue, and backfilling is off", (head.id,))
    now = calendar.now
    with calendar.trial():
        for other in list(calendar.holds.values()):
            if other.id >= entry.id:
                calendar.assign(other, None)
        # The nearest obstacle says most: what is taken now, or else what it would run into.
        for end in (now + 1, now + entry.work_ms):
            if needs := [placement.draws for placement in entry.demand.shortages(now, end)]:
                return obstacles(calendar, needs, (now, end))
    return Forecast("its turn has not come")


def paused(calendar: Calendar, entry: Entry, at: int) -> Forecast:
    """Who has a started lease's room at an instant when it does not run."""
    plan, placement = entry.planned, entry.placement
    with calendar.trial():
        calendar.assign(entry, None)
        end = max(plan.next_change(at) or at, at + 1) + calendar.policy.min_run_ms
        return obstacles(calendar, [placement.draws], (at, end))


def listed(names: Sequence[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)
