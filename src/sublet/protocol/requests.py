"""The bodies of API requests, with the limits on each."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from sublet.model.errors import BadInput
from sublet.model.fields import Text, without_nul
from sublet.model.lease import OnPreempt
from sublet.model.times import Moment, parse_exact_time
from sublet.model.units import DURATION_MAX_MS, SIZE_MAX_BYTES

BODY_MAX_BYTES = 4 << 20
PARTS_MAX = 1024
STEPS_MAX = 250
COUNT_MAX = 1_000_000


def _variable_name(text: str) -> str:
    if not text or "=" in text:
        raise ValueError("a variable's name may not be empty or hold '='")
    return without_nul(text)


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError("it must be an absolute path")
    return without_nul(path)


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


class CallerRequest(Message):
    """Where and how programs run."""

    folder: Annotated[str, AfterValidator(_absolute)] = "/"
    environment: dict[Annotated[str, AfterValidator(_variable_name)], Text] = {}
    umask: int = Field(default=0o022, ge=0, le=0o777)
    nice: int = Field(default=0, ge=-20, le=19)
    limits: dict[Annotated[int, Field(ge=0, le=15)], Annotated[int, Field(ge=-1, lt=2**63)]] = Field(
        default={}, description="Soft resource limits, by the kernel's number for each. -1 is none."
    )


class CommandRequest(CallerRequest):
    argv: list[Text] = Field(min_length=1)
    input: bool = Field(default=False, description="Whether the client will send standard input.")


Steps = Annotated[
    dict[str, Any], Field(max_length=STEPS_MAX, description="By name, as under `steps` in a stack file.")
]


class StackRequest(CallerRequest):
    steps: Steps
    on_failure: Literal["rollback", "keep"] = "rollback"
    keep_going: bool = False
    parallel: int | None = Field(default=None, ge=1, le=COUNT_MAX)


class LeaseRequest(Message):
    kind: Literal["queued", "now", "at"] = "queued"
    at: Time | None = None
    duration_ms: Duration | None = Field(default=None, description="Without one, the lease extends itself.")
    grace_ms: int | None = Field(default=None, ge=0, le=DURATION_MAX_MS)
    on_preempt: OnPreempt | None = None
    name: Word | None = None
    shape: ShapeRequest = ShapeRequest()
    command: CommandRequest | None = None
    stack: StackRequest | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if (self.kind == "at") != (self.at is not None):
            raise ValueError("`at` is given for a lease of kind at, and for no other")
        if self.kind == "at" and self.duration_ms is None:
            raise ValueError("a lease of kind at needs `duration_ms`")
        if self.command and self.stack:
            raise ValueError("a lease has a `command` or a `stack`, and not both")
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


class CancelRequest(Message):
    force: bool = Field(default=False, description="Run every teardown that is left, whichever of them fail.")


class ReviseRequest(Message):
    steps: Steps
    dry_run: bool = False


class StopRequest(Message):
    signal: Literal["TERM", "KILL"] = "TERM"


class SignalRequest(Message):
    attempt: int = Field(ge=1, description="As SUBLET_ATTEMPT gave it to the step.")
    values: dict[Word, Text] = Field(default={}, description="As text. Each is read as its declared type.")
    error: Annotated[str, Field(max_length=2000)] | None = None
