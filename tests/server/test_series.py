"""Recurring bookings."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from sublet.model.errors import BadInput, Refused
from sublet.model.times import parse_stamp
from sublet.model.units import DAY, HOUR, MINUTE
from sublet.protocol.requests import CancelRequest
from sublet.server.control.events import Change
from tests.server.site import NOON, booking

BERLIN, NEW_YORK = "Europe/Berlin", "America/New_York"


def starts(site, zone="UTC"):
    leases = site.controller.pool.leases.values()
    return [
        f"{datetime.fromtimestamp(e.term.start_ms / 1000, ZoneInfo(zone)):%m-%d %H:%M %Z}" for e in leases
    ]


@pytest.mark.parametrize("is_series_first", [True, False])
def test_an_overlap_that_only_the_change_of_clocks_makes_is_found(site, is_series_first):
    weekly = booking("2027-01-11T08:00:00Z", HOUR, every="FREQ=WEEKLY;COUNT=20", zone=BERLIN)
    january, april = booking("2027-01-18T07:00:00Z", HOUR), booking("2027-04-05T07:00:00Z", HOUR)
    first, second = (weekly, april) if is_series_first else (april, weekly)
    site.call(first)
    site.call(january)
    before = starts(site)

    with pytest.raises(Refused, match="no room at 2027-04-05T07:00"):
        site.call(second)

    assert starts(site) == before


@pytest.mark.parametrize(
    ("zone", "first", "expected"),
    [
        (BERLIN, "2027-03-27T02:30+01:00", ["03-27 02:30 CET", "03-28 03:30 CEST", "03-29 02:30 CEST"]),
        (BERLIN, "2027-10-30T02:30+02:00", ["10-30 02:30 CEST", "10-31 02:30 CEST", "11-01 02:30 CET"]),
        (NEW_YORK, "2027-03-13T01:30-05:00", ["03-13 01:30 EST", "03-14 01:30 EST", "03-15 01:30 EDT"]),
        (NEW_YORK, "2027-03-13T02:30-05:00", ["03-13 02:30 EST", "03-14 03:30 EDT", "03-15 02:30 EDT"]),
        (NEW_YORK, "2027-11-06T01:30-04:00", ["11-06 01:30 EDT", "11-07 01:30 EDT", "11-08 01:30 EST"]),
        (NEW_YORK, "2027-11-06T02:30-04:00", ["11-06 02:30 EDT", "11-07 02:30 EST", "11-08 02:30 EST"]),
    ],
)
@pytest.mark.parametrize("is_named", [True, False])
def test_a_daily_series_runs_once_on_the_days_when_the_clocks_change(site, zone, first, expected, is_named):
    rule = {BERLIN: "CET-1CEST,M3.5.0,M10.5.0/3", NEW_YORK: "EST5EDT,M3.2.0,M11.1.0"}[zone]

    site.call(booking(first, 10 * MINUTE, every="rrule:freq=daily;count=3", zone=zone if is_named else rule))

    assert starts(site, zone) == expected


def test_weekdays_until_a_date_skip_the_weekend_and_include_that_date(site):
    site.call(booking("2027-01-08T09:00Z", HOUR, every="FREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR;UNTIL=20270112"))

    assert starts(site) == ["01-08 09:00 UTC", "01-11 09:00 UTC", "01-12 09:00 UTC"]


def test_an_endless_series_is_held_sixty_days_ahead_across_restarts_and_tells_of_conflicts(site):
    first = site.call(booking("+10d", HOUR, every="weekly"))
    assert len(starts(site)) == 9
    other = site.call(booking("+73d", HOUR))

    site.call(Change(first, CancelRequest()))
    site.now += 13 * DAY
    site.restart()

    missed = site.view(other + 1)
    assert (missed["state"], missed["series"], parse_stamp(missed["start"])) == (
        "failed",
        first,
        NOON + 73 * DAY,
    )
    assert f"lease {other} (work) has booked" in missed["reason"]
    assert site.view(first + 1)["reason"] == f"Its series has no room at {missed['start']}."
    site.now += 7 * DAY
    site.step()
    assert parse_stamp(site.view(other + 2)["start"]) == NOON + 80 * DAY


def test_a_series_is_cancelled_through_any_of_its_leases_and_its_environment_is_erased(site):
    command = {"argv": ["work"], "environment": {"SECRET": "x"}}
    first, other = (
        site.call(booking("+1d", HOUR, every="daily", command=command)),
        site.call(booking("+1h", HOUR)),
    )
    site.call(Change(first, CancelRequest()))

    site.call(Change(first, CancelRequest(series=True)))
    site.restart()

    assert list(site.controller.pool.leases) == [other]
    assert site.store.snapshot().series == ()
    with pytest.raises(BadInput, match="booked by itself"):
        site.call(Change(other, CancelRequest(series=True)))


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("often", "needs FREQ"),
        ("FREQ=DAILY;FREQ=WEEKLY", "each part once"),
        ("FREQ=DAILY;INTERVAL=0", "1 or more"),
        ("FREQ=FORTNIGHTLY", "not a rule"),
        ("FREQ=DAILY;BYHOUR=25", "not a rule"),
        ("FREQ=DAILY;UNTIL=20271345", "UNTIL must be"),
        ("FREQ=DAILY;UNTIL=20200101", "no occurrence"),
        ("FREQ=YEARLY;BYMONTH=2;BYMONTHDAY=30", "no occurrence"),
        ("FREQ=SECONDLY", "at most 2,000 occurrences in 60 days"),
        ("FREQ=SECONDLY;BYMONTH=2", "longer FREQ"),
    ],
)
def test_a_rule_that_cannot_be_booked_is_refused_with_its_cause(site, rule, cause):
    with pytest.raises(BadInput, match=cause):
        site.call(booking("+1h", MINUTE, every=rule))


@pytest.mark.parametrize("zone", ["Mars/Olympus", "../../etc/passwd", "/etc/localtime", "Europe"])
def test_an_unknown_zone_is_refused(site, zone):
    with pytest.raises(BadInput, match="no time zone"):
        site.call(booking("+1h", MINUTE, every="daily", zone=zone))


def test_a_series_that_is_in_its_own_way_says_so(site):
    with pytest.raises(Refused, match="would be leases 1 to 3, overlap"):
        site.call(booking("+1h", 2 * DAY, every="FREQ=DAILY;COUNT=3"))
