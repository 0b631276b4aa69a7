"""The bodies of API requests, with the limits on each."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from sublet.model.errors import BadInput
from sublet.model.lease import OnPreempt
from sublet.model.times import Moment, parse_exact_time
from sublet.model.units import DURATION_MAX_MS, SIZE_MAX_BYTES

BODY_MAX_BYTES = 4 << 20
PARTS_MAX = 1024
COUNT_MAX = 1_000_000


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("it may not hold a NUL character")
    return text


def _variable_name(text: str) -> str:
    if not text or "=" in text:
        raise ValueError("a variable's name may not be empty or hold '='")
    return _without_nul(text)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("it must be an absolute path")
    return _without_nul(path)


def _time(text: str) -> str:
    try:
        parse_exact_time(text)
    except BadInput:
        raise ValueError("it must be RFC 3339, an offset such as +10m, or now") from None
    return text


Word = Annotated[str, Field(min_length=1, max_length=128)]
Duration = Annotated[int, Field(gt=0, le=DURATION_MAX_MS)]
Time = Annotated[
    str,
    AfterValidator(_time),
    Field(description="RFC 3339, `now`, or an offset from the server's clock such as `+10m`."),
]


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class ShapeRequest(Message):
    """Amounts are for each part."""

    cpus: int = Field(default=1, ge=1, le=COUNT_MAX)
    dedicated: bool = False
    memory_bytes: int | None = Field(default=None, gt=0, le=SIZE_MAX_BYTES)
    gpus: int = Field(default=0, ge=0, le=COUNT_MAX)
    parts: int = Field(default=1, ge=1, le=PARTS_MAX)
    pack: bool = False
    host: Word | None = None
    labels: dict[Word, Word] = Field(default={}, max_length=64)


class CommandRequest(Message):
    argv: list[Annotated[str, AfterValidator(_without_nul)]] = Field(min_length=1)
    folder: Annotated[str, AfterValidator(_absolute)] = "/"
    environment: dict[
        Annotated[str, AfterValidator(_variable_name)], Annotated[str, AfterValidator(_without_nul)]
    ] = {}
    umask: int = Field(default=0o022, ge=0, le=0o777)
    input: bool = Field(default=False, description="Whether the client will send standard input.")


class LeaseRequest(Message):
    kind: Literal["queued", "now", "at"] = "queued"
    at: Time | None = None
    duration_ms: Duration | None = Field(default=None, description="Without one, the lease extends itself.")
    grace_ms: int | None = Field(default=None, ge=0, le=DURATION_MAX_MS)
    on_preempt: OnPreempt | None = None
    name: Word | None = None
    shape: ShapeRequest = ShapeRequest()
    command: CommandRequest | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.kind == "at") != (self.at is not None):
            raise ValueError("`at` is given for a lease of kind at, and for no other")
        if self.kind == "at" and self.duration_ms is None:
            raise ValueError("a lease of kind at needs `duration_ms`")
        if self.command is None and self.duration_ms is None:
            raise ValueError("a lease without a command needs `duration_ms`")
        return self

    @property
    def start(self) -> Moment | None:
        return None if self.kind == "queued" else parse_exact_time(self.at or "now")


class WhenRequest(Message):
    shape: ShapeRequest = ShapeRequest()
    duration_ms: Duration
    after: Time = "now"


class ExtendRequest(Message):
    by_ms: Annotated[int, Field(ge=-DURATION_MAX_MS, le=DURATION_MAX_MS)] | Literal["max"]


class MoveRequest(Message):
    at: Time


class PauseRequest(Message):
    for_ms: Duration | None = None


class SignalRequest(Message):
    signal: Literal["TERM", "KILL"] = "TERM"
