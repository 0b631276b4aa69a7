"""Deadlines, leases that follow others, quotas and fair shares, through the controller and its store."""

import pytest

from sublet.model.errors import BadInput, Refused, WrongState
from sublet.model.lease import Cause
from sublet.model.times import stamp
from sublet.model.units import DAY, HOUR, MINUTE
from sublet.protocol.requests import CancelRequest, ExtendRequest, PauseRequest
from sublet.server.control.events import Change, Submit
from sublet.server.control.views import Views
from tests.server.site import NOON, booking, job


def states(site, *leases):
    return [site.view(lease)["state"] for lease in leases]


def test_a_requeued_deadline_keeps_its_next_stay_across_a_restart(site):
    due = site.start(job(kind="by", by="+9h", duration_ms=4 * HOUR, on_preempt="requeue"))
    site.call(booking("+1h", 4 * HOUR))
    site.restart(site.progress(due))

    site.go_to(NOON + HOUR)
    site.release(due)

    view = site.view(due)
    assert (view["state"], view["start"], view["end"]) == (
        "planned",
        stamp(NOON + 5 * HOUR),
        stamp(NOON + 9 * HOUR),
    )


def test_a_deadline_that_an_outage_breaks_joins_the_queue_and_says_so(site):
    due = site.start(job(kind="by", by="+5h", duration_ms=4 * HOUR, on_preempt="requeue"))
    lost = site.progress(due)

    site.now += 2 * HOUR
    site.restart(lost)
    site.release(due, Cause.REBOOT)

    assert site.view(due)["state"] == "starting"
    assert "cannot finish by" in site.view(due)["reason"]


def test_a_queued_lease_learns_the_time_and_price_that_it_was_granted(site):
    site.configure(rates={"cpu_hour": 1})
    site.call(booking("+3h", HOUR))

    view = site.view(site.call(job(duration_ms=8 * HOUR, least_ms=HOUR, grace_ms=0)))

    assert (view["duration_ms"], view["least_ms"], view["price"]) == (3 * HOUR, None, 12)


def test_a_lease_joins_the_queue_when_all_that_it_follows_have_succeeded(site):
    first, second = site.start(job(1)), site.start(job(1))
    last = site.call(job(1, after=[first, second], duration_ms=HOUR))
    site.call(Change(last, ExtendRequest(by_ms=HOUR)))

    finish(site, first, 0)
    site.restart(site.progress(second))
    assert site.view(last)["reason"] == f"It waits for lease {second} to succeed."
    finish(site, second, 0)

    assert (site.view(last)["state"], site.view(last)["duration_ms"]) == ("starting", 2 * HOUR)
    assert states(site, site.call(job(1, after=[first]))) == ["starting"]


def finish(site, lease, code):
    site.finish_operations(lease, code=code)
    site.release(lease, code=code)


def test_a_failure_cancels_the_whole_chain_that_follows_it(site):
    chain = [site.start(job())]
    for _ in range(1200):
        chain.append(site.controller.step(site.now, (), [job(after=chain[-1:])]).answers[0].lease)

    finish(site, chain[0], 3)

    assert site.controller.pool.leases == {}
    assert "which did not succeed: it is failed" in site.view(chain[1])["reason"]
    with pytest.raises(WrongState, match="could never start"):
        site.call(job(after=chain[-1:]))
    with pytest.raises(BadInput, match="no lease 9999"):
        site.call(job(after=[9999]))


def test_work_inside_a_booking_takes_turns_within_it_and_leaves_the_rest_of_the_host_alone(site):
    room = site.call(booking("+1m", HOUR, cpus=2))
    first, second = (site.call(job(2, within=room, duration_ms=20 * MINUTE)) for _ in range(2))
    assert "to run" in site.view(first)["reason"]

    site.go_to(NOON + MINUTE)
    site.finish_operations(room)
    site.finish_operations(first)
    site.restart(site.progress(room), site.progress(first))

    assert states(site, first, second, site.call(job(2))) == ["running", "queued", "starting"]
    assert site.orders[first].within == room
    with pytest.raises(WrongState, match="inside"):
        site.call(Change(room, PauseRequest()))
    site.call(Change(room, CancelRequest()))
    assert states(site, first, second) == ["ending", "cancelled"]


def test_work_that_no_longer_fits_its_booking_says_so_and_starts_if_that_is_extended(site):
    room = site.start(booking("now", HOUR))
    first, second = (
        site.start(job(within=room, duration_ms=40 * MINUTE)),
        site.call(job(within=room, duration_ms=40 * MINUTE)),
    )

    assert (
        "ends before it would finish" in Views(site.controller.pool).why(site.store.lease(second))["reason"]
    )
    site.call(Change(room, ExtendRequest(by_ms=HOUR)))

    assert site.view(second)["start"] > site.view(first)["end"]


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"cpus": 3}, "more than lease 1 has booked"),
        ({"duration_ms": HOUR}, "has only 1h"),
        ({"shape": {"dedicated": True}}, "none to dedicate"),
        ({"after": [1]}, "both inside"),
    ],
)
def test_work_that_its_booking_could_never_hold_is_refused(site, asked, cause):
    with pytest.raises(BadInput, match=cause):
        site.call(job(**{"cpus": 1, "within": site.call(booking("+1h", HOUR, cpus=2))} | asked))


@pytest.mark.parametrize("on_preempt", ["freeze", "requeue", "never"])
@pytest.mark.parametrize("edit", [PauseRequest(for_ms=30 * MINUTE), ExtendRequest(by_ms=HOUR)])
def test_work_is_neither_paused_nor_extended_past_the_end_of_its_booking(site, on_preempt, edit):
    room = site.start(booking("now", HOUR))
    work = site.start(job(within=room, duration_ms=40 * MINUTE, on_preempt=on_preempt))

    with pytest.raises(Refused, match="lease 1, inside which it runs, ends before it would finish"):
        site.call(Change(work, edit))

    assert site.view(work)["end"] == stamp(NOON + 40 * MINUTE)


def test_waiting_work_is_extended_only_as_far_as_its_booking_could_hold(site):
    work = site.call(job(within=site.call(booking("+1h", HOUR)), duration_ms=MINUTE, grace_ms=0))

    site.call(Change(work, ExtendRequest(by_ms="max")))

    assert site.view(work)["duration_ms"] == HOUR
    with pytest.raises(Refused, match="Extend that first"):
        site.call(Change(work, ExtendRequest(by_ms=MINUTE)))


def test_work_that_outlasts_its_booking_expires_and_is_not_requeued(site):
    work = site.start(job(within=site.start(booking("now", HOUR)), on_preempt="requeue"))
    site.go_to(site.orders[work].stop_ms)

    site.release(work)

    assert states(site, work) == ["expired"]


def test_a_lowered_quota_takes_no_promise_away(site):
    running, booked = site.start(job(2)), site.call(booking("+1d", HOUR))

    site.configure(site.progress(running), quotas={"user": {"*": {"cpus": 1}}})

    assert states(site, running, booked) == ["running", "planned"]
    with pytest.raises(BadInput, match="quota"):
        site.call(job(2))


def test_fair_shares_outlast_a_restart(site):
    heavy = site.start(job(duration_ms=DAY))
    site.go_to(NOON + HOUR)
    finish(site, heavy, 0)
    site.configure(planner={"order": "fair"})

    again, newcomer = (each.lease for each in site.step(job(), Submit(job().request, "lab2")).answers)

    assert states(site, again, newcomer) == ["queued", "starting"]


def test_maintenance_takes_the_whole_host_and_is_free(site):
    site.configure(rates={"cpu_hour": 1}, quotas={"user": {"*": {"cpus": 1}}})
    window = site.call(booking("+100h", HOUR, maintenance=True, command=None))

    waiting = site.store.lease(site.call(job(1, duration_ms=240 * HOUR)))

    why = Views(site.controller.pool).why(waiting)
    assert (why["blockers"], site.view(window)["price"]) == ([window], 0)
    assert "With -t 4d3h59m or less it would start now." in why["reason"]


def test_only_a_virtual_machine_can_be_saved(site):
    with pytest.raises(BadInput, match="virtual machine"):
        site.call(job(on_preempt="save"))
