"""The keywords that describe a lease. Each becomes the text of an option, and is read as that is."""

import os
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict

from sublet.client import keys
from sublet.model.errors import BadInput, quoted, suggestion

Duration = str | timedelta
Time = str | datetime
Size = str | int
Folder = str | os.PathLike[str]

_KEYS = {
    {"in": "within", "label": "labels", "counter": "counters"}.get(name, name.replace("-", "_")): key
    for name, key in keys.KEYS.items()
} | {"key": keys.Key("key")}
_SIZES = ("mem", "page_size")


class ShapeKeywords(TypedDict, total=False):
    cpus: int
    dedicated: bool
    dedicated_cpus: int | None
    dedicated_mask: str | None
    threads: Literal["prefer", "require", "isolate"] | None
    helper_threads: Literal["lease", "share", "isolate"]
    require_isolation: bool
    numa: int | str | None
    page_size: Size
    mem: Size | None
    gpus: int
    gpu_model: str | None
    counters: Mapping[str, Size]
    parts: int
    also: Sequence[str]
    pack: bool
    host: str | None
    labels: Mapping[str, str]
    project: str | None


class _LeaseKeywords(ShapeKeywords, total=False):
    time_min: Duration | None
    name: str | None
    grace: Duration | None
    on_preempt: Literal["freeze", "requeue", "never"] | None
    max_price: float | None
    key: str | None


class BookKeywords(_LeaseKeywords, total=False):
    every: str | None
    sublet: bool


class QueueKeywords(_LeaseKeywords, total=False):
    now: bool
    by: Time | None
    not_before: Time | None
    within: int | None
    after: Sequence[int]
    priority: int
    min_run: Duration | None
    checkpoint: str | None


def check_known(given: Mapping[str, object], kind: type) -> None:
    """As Python itself does for a function whose keywords are spelled out."""
    for name in given.keys() - kind.__annotations__.keys():
        raise TypeError(f"There is no keyword {quoted(name)} here. {suggestion(name, kind.__annotations__)}")


def fields_of(given: Mapping[str, object]) -> dict[str, Any]:
    fields = keys.read({name: _written(name, value) for name, value in given.items()}, _KEYS)
    shape = keys.take_shape(fields)
    return fields | {"shape": shape}


def required(name: str, value: object) -> object:
    if value is None:
        raise BadInput(f"{name} must be given.", field=[name])
    return value


def _written(name: str, value: object) -> object:
    match value:
        case None:
            return None
        case Mapping():
            return [f"{left}={right}" for left, right in value.items()]
        case Sequence() if not isinstance(value, str):
            return [text_of(each) for each in value]
        case int() if name in _SIZES:
            return f"{value}B"
    return text_of(value)


def text_of(value: object) -> str:
    """A datetime without a zone is local, as it is everywhere in Python."""
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    return value.isoformat() if isinstance(value, datetime) else str(value)
