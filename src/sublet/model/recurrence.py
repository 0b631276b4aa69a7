"""The starts of a recurring booking: an RFC 5545 rule, applied to the wall clock of a zone."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import MAXYEAR, UTC, datetime, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from dateutil import rrule, tz

from sublet.model.errors import BadInput, quoted
from sublet.model.lookalikes import advice, plain

YEARS_MAX = 100
"""From the first occurrence of a rule that ends to its last."""
POSITIONS_MAX = 10
TIMES_IN_AN_HOUR_MAX = 12
"""dateutil works these and the positions out for every period, even of a rule that never occurs."""

_NUMBERS = {
    "BYSECOND": (0, 59),
    "BYMINUTE": (0, 59),
    "BYHOUR": (0, 23),
    "BYMONTH": (1, 12),
    "BYMONTHDAY": (-31, 31),
    "BYYEARDAY": (-366, 366),
    "BYWEEKNO": (-53, 53),
    "BYSETPOS": (-366, 366),
}
_DAY = "(MO|TU|WE|TH|FR|SA|SU)"
_WORDS = {
    "FREQ": ("SECONDLY|MINUTELY|HOURLY|DAILY|WEEKLY|MONTHLY|YEARLY", "a word such as DAILY or WEEKLY"),
    "BYDAY": (rf"(([+-]?(0?[1-9]|[1-4][0-9]|5[0-3]))?{_DAY}(,(?!$)|$))+", "days such as MO,TH or -1FR"),
    "WKST": (_DAY, "a day such as MO"),
    "INTERVAL": ("0*[1-9][0-9]{0,8}", "1 or more, in at most 9 digits"),
    "COUNT": ("0*[1-9][0-9]{0,8}", "1 or more, in at most 9 digits"),
    "UNTIL": ("[0-9]{8}(T[0-9]{6}Z?)?", "like 20270630 or 20270630T170000Z"),
}
_NAMED = {"daily": "FREQ=DAILY", "weekdays": "FREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR", "weekly": "FREQ=WEEKLY"}
_PART = re.compile(r"([A-Z]+)=([A-Z0-9,+-]+)")
_ZONE_NAME = r"(?:[A-Za-z]{3,}|<[A-Za-z0-9+-]+>)"
_HOURS = r"[+-]?[0-9]{1,3}(?::[0-9]{2}){0,2}"
_CHANGE = rf",(?:M(?:[1-9]|1[0-2])\.[1-5]\.[0-6]|J?[0-9]{{1,3}})(?:/{_HOURS})?"
_POSIX_ZONE = re.compile(rf"{_ZONE_NAME}{_HOURS}(?:{_ZONE_NAME}(?:{_HOURS})?(?:{_CHANGE}{_CHANGE})?)?")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
# The calendar repeats after this long.
_CYCLE_YEARS = 400
_TOO_LONG = f"a series lasts at most {YEARS_MAX} years"


class Recurrence(NamedTuple):
    rule: str
    zone: str
    since: str
    """The wall-clock time, in ISO form, from which the rule counts."""

    @classmethod
    def of(cls, text: str, zone: str, first_ms: int) -> "Recurrence":
        wall = (_EPOCH + first_ms * _MILLISECOND).astimezone(_zone(zone)).replace(tzinfo=None)
        words = re.sub(r" ?([;,=:]) ?", r"\1", " ".join(plain(text).split()))
        rule = _NAMED.get(words.lower()) or words.upper().removeprefix("RRULE:").rstrip(";")
        return cls(rule, zone, wall.isoformat())

    @property
    def is_endless(self) -> bool:
        return not {"COUNT", "UNTIL"} & self._parts().keys()

    def starts(self) -> Iterator[tuple[int, "Recurrence"]]:
        """Each instant, with the same recurrence from there on.

        A time that daylight saving skips runs as far after the gap as it was into it, and a doubled one once.
        """
        zone, parts = _zone(self.zone), self._parts()
        last_ms = self._until_ms(parts.pop("UNTIL"), zone) if "UNTIL" in parts else None
        last_year = MAXYEAR if self.is_endless else datetime.fromisoformat(self.since).year + YEARS_MAX
        previous_ms, count = None, 0
        for wall in self._walls(parts):
            start_ms = _instant(wall, zone)
            if last_ms is not None and start_ms > last_ms:
                return
            if wall.year > last_year:
                raise self._fault(_TOO_LONG)
            count += 1
            if previous_ms is None or start_ms > previous_ms:
                previous_ms = start_ms
                yield start_ms, self._replace(since=wall.isoformat())
        if last_ms is None and 0 < count < int(parts.get("COUNT", 0)):
            raise self._fault(_TOO_LONG)

    def _walls(self, parts: dict[str, str]) -> Iterator[datetime]:
        """dateutil searches up to the year 9999 for a day that never comes, so it is started near there."""
        since = datetime.fromisoformat(self.since)
        shift = (MAXYEAR - YEARS_MAX - 1 - since.year) // _CYCLE_YEARS * _CYCLE_YEARS
        rule = ";".join(f"{name}={value}" for name, value in parts.items())
        try:
            for wall in rrule.rrulestr(rule, dtstart=since.replace(year=since.year + shift)):
                yield wall.replace(year=wall.year - shift, microsecond=since.microsecond)
        except IndexError:
            raise self._fault("a month has at most five of each day in BYDAY") from None
        except (ValueError, TypeError, OverflowError) as error:
            raise self._fault(str(error)) from None

    def _parts(self) -> dict[str, str]:
        found = [_PART.fullmatch(each) for each in self.rule.split(";")]
        parts = {each[1]: each[2] for each in found if each}
        if len(parts) < len(found) or "FREQ" not in parts:
            raise self._fault("it needs FREQ, and each part once as NAME=VALUE")
        for name, value in parts.items():
            self._check_part(name, value)
        lengths = {name: parts.get(name, "").count(",") + 1 for name in _NUMBERS}
        if lengths["BYSETPOS"] > POSITIONS_MAX:
            raise self._fault(f"BYSETPOS has at most {POSITIONS_MAX} positions")
        if lengths["BYMINUTE"] * lengths["BYSECOND"] > TIMES_IN_AN_HOUR_MAX:
            raise self._fault(f"BYMINUTE and BYSECOND come to at most {TIMES_IN_AN_HOUR_MAX} times an hour")
        is_filtered = any(name.startswith("BY") for name in parts)
        if (parts["FREQ"] in ("SECONDLY", "MINUTELY") and is_filtered) or (
            parts["FREQ"] in ("HOURLY", "DAILY") and "BYSETPOS" in parts
        ):
            raise self._fault("use a longer FREQ with those BY parts")
        return parts

    def _check_part(self, name: str, value: str) -> None:
        if name in _WORDS:
            if not re.fullmatch(_WORDS[name][0], value):
                raise self._fault(f"{name} must be {_WORDS[name][1]}")
            return
        if name not in _NUMBERS:
            raise self._fault(f"RFC 5545 has no part {quoted(name)}")
        least, most = _NUMBERS[name]
        for each in value.split(","):
            is_in_range = re.fullmatch(r"[+-]?[0-9]{1,3}", each) and least <= int(each) <= most
            if not is_in_range or (least and not int(each)):
                raise self._fault(f"{name} takes numbers from {least} to {most}{', but not 0' * (least < 0)}")

    def _until_ms(self, text: str, zone: tzinfo) -> int:
        with suppress(ValueError, OverflowError):
            wall = datetime.fromisoformat(text.removesuffix("Z") if "T" in text else f"{text}T235959")
            return _instant(wall, UTC if text.endswith("Z") else zone) + 999
        raise self._fault(f"UNTIL must be {_WORDS['UNTIL'][1]}")

    def _fault(self, why: str) -> BadInput:
        return BadInput(
            f"{quoted(self.rule, 80)} is not a rule that can be booked: {why}.{advice(self.rule)} "
            "Give daily, weekdays, weekly or a rule such as 'FREQ=WEEKLY;BYDAY=MO,TH;COUNT=10'.",
            field=["every"],
        )


def _instant(wall: datetime, zone: tzinfo) -> int:
    return (tz.resolve_imaginary(wall.replace(tzinfo=zone)) - _EPOCH) // _MILLISECOND


def _zone(name: str) -> tzinfo:
    """By its name in the time zone database, or as a POSIX rule."""
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name)
    with suppress(ValueError, IndexError):
        if _POSIX_ZONE.fullmatch(name):
            zone = tz.tzstr(re.sub(r"<[^>]*>", "ZONE", name), posix_offset=True)
            # dateutil checks an offset only when it comes to use it.
            for instant in (_EPOCH, *(zone.transitions(_EPOCH.year) or ())):
                (instant + timedelta(hours=12)).replace(tzinfo=zone).utcoffset()
            return zone
    raise BadInput(f"The server knows no time zone {quoted(name)}. Set TZ to a name such as Europe/Berlin.")
