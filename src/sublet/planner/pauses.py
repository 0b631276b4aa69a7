"""New plans for work that has started: when a booking takes its room, and when room comes back."""

from sublet.model.lease import OnPreempt
from sublet.model.plan import Plan
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.fit import continuation, fits, until_evicted
from sublet.planner.holds import lift_holds, put_back


def give_way(calendar: Calendar, entry: Entry, since: int) -> None:
    """Lift a pausable lease's soft claims from an instant on."""
    plan = entry.planned
    if since < plan.end_ms:
        # An empty run at the old end leaves a frozen lease its memory and GPUs, which are firm until then.
        anchor = ((plan.end_ms, plan.end_ms),) if entry.freezes else ()
        calendar.assign(entry, plan._replace(runs=plan.runs_before(since) + anchor))


def replanned(
    calendar: Calendar,
    entry: Entry,
    plan: Plan,
    since: int,
    *,
    work_ms: int | None = None,
    notice_ms: int = 0,
) -> Plan | None:
    """The rest of a plan at its earliest fit, pausing as late as possible. Its claims must be lifted.

    An eviction needs the lease's whole grace period, beginning at least `notice_ms` from now.
    """
    if work_ms is None:
        work_ms = plan.left_ms(since) + plan.cut_ms
    whole = continuation(calendar, entry, plan, since, work_ms)
    if fits(entry, whole, calendar.now):
        return whole
    if entry.request.on_preempt is not OnPreempt.REQUEUE:
        return None
    evicted = until_evicted(entry, whole, calendar.now)
    return evicted if evicted.left_ms(calendar.now + notice_ms) >= entry.request.term.grace_ms else None


def shorten_pauses(calendar: Calendar) -> None:
    """Let interrupted work use room that has come free. Only holds that are ahead of it keep their place."""
    now = calendar.now
    for entry in list(calendar.interrupted.values()):
        plan = entry.planned
        can_be_bettered = not entry.is_stopping(now) if plan.cut_ms else plan.runs[-1][0] > now
        if not can_be_bettered:
            del calendar.interrupted[entry.id]
    if not calendar.interrupted:
        return
    holds = lift_holds(calendar)
    for entry in sorted([*holds, *calendar.interrupted.values()], key=lambda entry: entry.id):
        if entry.waiting:
            put_back(calendar, entry, holds[entry])
            continue
        old = entry.planned
        calendar.assign(entry, None)
        new = replanned(calendar, entry, old, now)
        is_better = new is not None and (new.cut_ms, new.end_ms) <= (old.cut_ms, old.end_ms)
        calendar.assign(entry, new if is_better else old)
