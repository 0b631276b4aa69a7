"""Durations in milliseconds and sizes in bytes, as people type and read them."""

import re
from decimal import Decimal

from sublet.model.errors import BadInput, quoted

SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
DURATION_MAX_MS = 36_500 * DAY

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
SIZE_MAX_BYTES = 1024**2 * TIB

_TEXT_MAX = 64
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_AMOUNT = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_DURATION_UNITS = {
    name: length
    for length, names in {
        1: "ms",
        SECOND: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "w week weeks",
    }.items()
    for name in names.split()
}
_SIZE_UNITS = {"b": 1} | {
    letter + suffix: size
    for letter, size in zip("kmgt", (KIB, MIB, GIB, TIB), strict=True)
    for suffix in ("", "b", "i", "ib")
}


def parse_duration(text: str) -> int:
    """Milliseconds in `90s`, `1h30m` or `1.5d`."""
    amounts = _amounts(text, _DURATION_UNITS)
    if not amounts:
        why = ", since Slurm and OAR read that form differently" if ":" in text else ""
        raise BadInput(f"{quoted(text)} is not a duration{why}. Give units, as in 90s, 1h30m or 2d.")
    if sum(amounts) > DURATION_MAX_MS:
        raise BadInput(f"{quoted(text)} is too long. A duration is at most 100 years.")
    return sum(amounts)


def parse_size(text: str) -> int:
    """Bytes in `512M`, `32G` or `32GiB`. Every unit is binary."""
    amounts = _amounts(text, _SIZE_UNITS)
    if len(amounts) != 1:
        raise BadInput(f"{quoted(text)} is not a size. Give a unit, as in 512M or 32G.")
    if amounts[0] > SIZE_MAX_BYTES:
        raise BadInput(f"{quoted(text)} is too large. A size is at most {format_size(SIZE_MAX_BYTES)}.")
    return amounts[0]


def _amounts(text: str, units: dict[str, int]) -> list[int]:
    """Each number in the text times its unit, or nothing if the text holds anything else."""
    text = text.strip().lower()
    if len(text) > _TEXT_MAX or _AMOUNT.sub("", text):
        return []
    pairs = _AMOUNT.findall(text)
    if any(unit not in units for _, unit in pairs):
        return []
    return [int(Decimal(number) * units[unit]) for number, unit in pairs]


def format_duration(length_ms: int) -> str:
    """The exact duration, in a form that `parse_duration` reads back."""
    text = ""
    for unit, name in ((DAY, "d"), (HOUR, "h"), (MINUTE, "m")):
        count, length_ms = divmod(length_ms, unit)
        if count:
            text += f"{count}{name}"
    if length_ms or not text:
        text += f"{length_ms / SECOND:g}s"
    return text


def format_size(size_bytes: int) -> str:
    for unit, name in ((TIB, "T"), (GIB, "G"), (MIB, "M"), (KIB, "K")):
        if size_bytes >= unit:
            return f"{size_bytes / unit:.1f}".removesuffix(".0") + name
    return f"{size_bytes}B"


def exact_size(size_bytes: int) -> str:
    """In the largest unit that loses nothing, so that `parse_size` reads it back."""
    units = ((TIB, "T"), (GIB, "G"), (MIB, "M"), (KIB, "K"), (1, "B"))
    return next(f"{size_bytes // unit}{name}" for unit, name in units if size_bytes % unit == 0)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
