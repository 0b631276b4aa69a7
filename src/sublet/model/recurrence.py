"""The starts of a recurring booking: an RFC 5545 rule, applied to the wall clock of a zone."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo

from dateutil import rrule, tz

from sublet.model.errors import BadInput, quoted

_NAMED = {"daily": "FREQ=DAILY", "weekdays": "FREQ=WEEKLY;BYDAY=MO,TU,WE,TH,FR", "weekly": "FREQ=WEEKLY"}
_PART = re.compile(r"([A-Z]+)=([A-Z0-9,+-]+)")
_UNTIL = re.compile(r"[0-9]{8}(T[0-9]{6}Z?)?")
_POSIX_ZONE = re.compile(r"(?:[A-Za-z]{3,}|<[\w+-]+>)[+-]?[0-9][\w<>:,./+-]*")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
# The calendar repeats after this long.
_CYCLE_YEARS = 400


class Recurrence(NamedTuple):
    rule: str
    zone: str
    since: str
    """The wall-clock time, in ISO form, from which the rule counts."""

    @classmethod
    def of(cls, text: str, zone: str, first_ms: int) -> "Recurrence":
        wall = (_EPOCH + first_ms * _MILLISECOND).astimezone(_zone(zone)).replace(tzinfo=None)
        rule = _NAMED.get(text.strip().lower()) or text.strip().upper().removeprefix("RRULE:").rstrip(";")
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
        previous_ms = None
        for wall in self._walls(parts):
            start_ms = _instant(wall, zone)
            if last_ms is not None and start_ms > last_ms:
                return
            if previous_ms is None or start_ms > previous_ms:
                previous_ms = start_ms
                yield start_ms, self._replace(since=wall.isoformat())

    def _walls(self, parts: dict[str, str]) -> Iterator[datetime]:
        """dateutil searches up to the year 9999 for a day that never comes, so it is started near there."""
        since = datetime.fromisoformat(self.since)
        shift = (9900 - since.year) // _CYCLE_YEARS * _CYCLE_YEARS
        rule = ";".join(f"{name}={value}" for name, value in parts.items())
        try:
            for wall in rrule.rrulestr(rule, dtstart=since.replace(year=since.year + shift)):
                yield wall.replace(year=wall.year - shift, microsecond=since.microsecond)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise self._fault(str(error)) from None

    def _parts(self) -> dict[str, str]:
        found = [_PART.fullmatch(each) for each in self.rule.split(";")]
        parts = {each[1]: each[2] for each in found if each}
        if len(parts) < len(found) or "FREQ" not in parts:
            raise self._fault("it needs FREQ, and each part once as NAME=VALUE")
        if any(not parts.get(name, "1").strip("0").isdigit() for name in ("INTERVAL", "COUNT")):
            raise self._fault("INTERVAL and COUNT must be 1 or more")
        is_filtered = any(name.startswith("BY") for name in parts)
        if (parts["FREQ"] in ("SECONDLY", "MINUTELY") and is_filtered) or (
            parts["FREQ"] in ("HOURLY", "DAILY") and "BYSETPOS" in parts
        ):
            raise self._fault("use a longer FREQ with those BY parts")
        return parts

    def _until_ms(self, text: str, zone: tzinfo) -> int:
        with suppress(ValueError, OverflowError):
            if _UNTIL.fullmatch(text):
                wall = datetime.fromisoformat(text.removesuffix("Z") if "T" in text else f"{text}T235959")
                return _instant(wall, UTC if text.endswith("Z") else zone) + 999
        raise self._fault("UNTIL must be like 20270630 or 20270630T170000Z")

    def _fault(self, why: str) -> BadInput:
        return BadInput(
            f"{quoted(self.rule, 80)} is not a rule that can be booked: {why}. "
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
            return tz.tzstr(re.sub(r"<[^>]*>", "ZONE", name), posix_offset=True)
    raise BadInput(f"The server knows no time zone {quoted(name)}. Set TZ to a name such as Europe/Berlin.")
