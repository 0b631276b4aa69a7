"""Changing a lease that is on the calendar. Each change is made whole, or leaves everything as it was."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from sublet.model.errors import Refused
from sublet.model.lease import Request
from sublet.model.plan import Plan
from sublet.model.term import Term
from sublet.model.times import stamp
from sublet.model.units import format_duration
from sublet.planner import explain
from sublet.planner.admission import Admission
from sublet.planner.calendar import Calendar, Entry
from sublet.planner.fit import continuation, first_conflict, fits
from sublet.planner.holds import holds_aside, lift_holds
from sublet.planner.offers import earliest_slots
from sublet.planner.pauses import replanned, shorten_pauses


def book(calendar: Calendar, entry: Entry) -> None:
    """Give a booking the time of its term."""
    start = entry.request.term.start_ms
    assert start is not None
    with calendar.trial() as trial:
        admission = Admission(calendar, entry, ((start, start + entry.work_ms),))
        if not admission.admit():
            cause = explain.refusal(calendar, admission)
            slots = earliest_slots(calendar, entry, admission.start)
            raise Refused(
                f"There is no room at {stamp(start)}: {cause}. "
                f"The earliest start that works is {stamp(slots[0][0])}.",
                alternatives=slots,
            )
        trial.keep()


def rebook(calendar: Calendar, entry: Entry, request: Request) -> None:
    """Book a lease that has not started afresh, for another start or another lead."""
    old = entry.request
    with calendar.trial() as trial:
        calendar.assign(entry, None)
        shorten_pauses(calendar)
        entry.request = request
        try:
            book(calendar, entry)
        except Refused:
            entry.request = old
            raise
        trial.keep()


def resize(calendar: Calendar, entry: Entry, duration_ms: int) -> None:
    """Make a lease longer or shorter, where it is."""
    term = replace(entry.request.term, duration_ms=duration_ms)
    with calendar.trial() as trial:
        obstacle = _resize(calendar, entry, term)
        if obstacle is None:
            trial.keep()
            entry.set_term(term)
            return
        cause = obstacle()
    refusal = f"There is no room to extend {entry.request}: {cause}."
    old_ms, most_ms = entry.request.term.duration_ms, longest(calendar, entry, duration_ms)
    if most_ms == old_ms:
        raise Refused(f"{refusal} Not even a shorter extension fits.")
    with calendar.trial():
        term = replace(term, duration_ms=most_ms)
        _resize(calendar, entry, term)
        plan = entry.planned
    raise Refused(
        f"{refusal} The most that fits is +{format_duration(most_ms - old_ms)}.",
        alternatives=[(plan.start_ms, plan.end_ms if entry.is_booking else plan.stop_ms(term.grace_ms))],
    )


def longest(calendar: Calendar, entry: Entry, limit_ms: int) -> int:
    """The longest duration, up to a limit, that the lease could be given."""

    def is_too_long(duration_ms: int) -> bool:
        with calendar.trial():
            return _resize(calendar, entry, replace(entry.request.term, duration_ms=duration_ms)) is not None

    return _most(entry.request.term.duration_ms, limit_ms, is_too_long)


def _most(least: int, limit: int, is_too_much: Callable[[int], bool]) -> int:
    if limit <= least or not is_too_much(limit):
        return max(least, limit)
    return least + bisect_left(range(least + 1, limit), True, key=is_too_much)


def _resize(calendar: Calendar, entry: Entry, term: Term) -> Callable[[], str] | None:
    """Plan the lease for a new term. If that fails, return a way to say why, within the same trial."""
    old, now = entry.plan, calendar.now
    calendar.assign(entry, None)
    if entry.waiting or old is None:
        return None
    more_ms = term.claimed_ms - entry.work_ms
    if entry.is_booking:
        return _resize_booking(calendar, entry, old, old.end_ms + more_ms, term.grace_ms)
    if old.cut_ms and old.cut_ms + more_ms > 0:
        calendar.assign(entry, old._replace(cut_ms=old.cut_ms + more_ms))
    elif more_ms <= 0:
        end = old.stop_ms(-more_ms - old.cut_ms)
        calendar.assign(entry, old._replace(runs=old.runs_before(end), cut_ms=0))
    else:
        return _continue(calendar, entry, old, old.left_ms(now) + more_ms)
    return None


def _resize_booking(
    calendar: Calendar, entry: Entry, old: Plan, end: int, grace_ms: int
) -> Callable[[], str] | None:
    """If its owner has paused it past its new TERM, it resumes only for that."""
    *earlier, (last_start, _) = old.runs
    if old.paused_until_ms > calendar.now:
        last_start = min(last_start, max(end - grace_ms, calendar.now))
        old = old._replace(paused_until_ms=last_start)
    runs = (*earlier, (last_start, end))
    if end > old.end_ms:
        admission = Admission(calendar, entry, runs, extends=old)
        if not admission.admit():
            return lambda: explain.refusal(calendar, admission, entry.demand.at(old.cells).draws)
    calendar.assign(entry, old._replace(runs=runs))
    return None


def _continue(calendar: Calendar, entry: Entry, plan: Plan, work_ms: int) -> Callable[[], str] | None:
    """Give started work, whose claims are lifted, a whole plan from now on. It displaces only holds."""
    with holds_aside(calendar):
        new = continuation(calendar, entry, plan, calendar.now, work_ms)
        if fits(entry, new, calendar.now):
            calendar.assign(entry, new)
            return None

    def cause() -> str:
        lift_holds(calendar)
        at = first_conflict(entry, new, calendar.now)
        placement = entry.demand.at(new.cells)
        needs = placement.draws if new.run_at(at) else placement.kept
        return explain.obstacles(calendar, [needs], (at, at + 1)).reason

    return cause


def pause(calendar: Calendar, entry: Entry, until: int) -> None:
    """Freeze a started lease until an instant. If that is now, resume it as soon as there is room."""
    old, now = entry.planned, calendar.now
    if entry.is_booking:
        resume = min(until, old.stop_ms(entry.request.term.grace_ms))
        calendar.assign(entry, old.continued(now, ((resume, old.end_ms),))._replace(paused_until_ms=resume))
        return
    with calendar.trial() as trial:
        calendar.assign(entry, None)
        work_ms = old.left_ms(now) + old.cut_ms
        if obstacle := _continue(calendar, entry, old._replace(paused_until_ms=until), work_ms):
            raise Refused(
                f"There is no room for {entry.request} to finish if it is paused until {stamp(until)}, "
                f"since it keeps its memory and GPUs: {obstacle()}. Give a shorter --for."
            )
        trial.keep()


def stop(calendar: Calendar, entry: Entry) -> None:
    """Leave a started lease only its grace period, or as much of it as its cores are free for."""
    old, now = entry.planned, calendar.now
    end = now + min(entry.request.term.grace_ms, old.left_ms(now))
    if run := old.run_at(now):
        calendar.assign(entry, Plan(old.cells, old.runs_before(min(end, run[1]))))
        return
    with holds_aside(calendar):
        calendar.assign(entry, None)
        thawed = Plan(old.cells, old.continued(now, ((now, end),)).runs)
        calendar.assign(entry, thawed._replace(runs=thawed.runs_before(first_conflict(entry, thawed, now))))


def correct(calendar: Calendar, entry: Entry, work_ms: int, *, running: bool) -> None:
    """Plan for the work that a started lease really has left, or for as much of it as fits."""
    old, now = entry.planned, calendar.now
    if running and old.end_ms <= now:
        old = old.continued(now, ((now, now + 1),))

    with holds_aside(calendar):
        calendar.assign(entry, None)
        plan = replanned(calendar, entry, old, now, work_ms=work_ms)
        if plan is None:
            most_ms = _most(
                0, work_ms, lambda ms: not fits(entry, continuation(calendar, entry, old, now, ms), now)
            )
            plan = continuation(calendar, entry, old, now, most_ms)._replace(cut_ms=work_ms - most_ms)
        calendar.assign(entry, plan)
