"""What the controller is told, and what one round of its decisions comes to."""

from dataclasses import dataclass, field

from sublet.model.errors import SubletError
from sublet.model.records import Changes, Key
from sublet.protocol.orders import Desired
from sublet.protocol.reports import Hello, Report
from sublet.protocol.requests import (
    CancelRequest,
    CommandRequest,
    ExtendRequest,
    LeaseRequest,
    MoveRequest,
    PauseRequest,
    ReviseRequest,
    SignalRequest,
)


class Resume:
    pass


class Recover:
    pass


@dataclass(frozen=True, slots=True)
class CloseInput:
    step: str


@dataclass(frozen=True, slots=True)
class StopStep:
    step: str
    number: int


@dataclass(frozen=True, slots=True)
class SignalStep:
    step: str
    request: SignalRequest


TermEdit = CancelRequest | ExtendRequest | MoveRequest | PauseRequest | Resume
StackEdit = CommandRequest | ReviseRequest | Recover | CloseInput | StopStep | SignalStep


@dataclass(frozen=True, slots=True)
class Submit:
    request: LeaseRequest
    owner: str
    key: Key | None = None


@dataclass(frozen=True, slots=True)
class Change:
    lease: int
    edit: TermEdit | StackEdit
    key: Key | None = None


Call = Submit | Change
News = Hello | Report


@dataclass(frozen=True, slots=True)
class Done:
    """A call took effect on this lease. If it added a step, this is the step's name."""

    lease: int
    step: str | None = None


@dataclass(frozen=True, slots=True)
class Round:
    """Commit the changes, and only then give the answers and send the orders."""

    changes: Changes
    answers: list[Done | SubletError]
    """One for each call, in order."""
    orders: dict[str, Desired] = field(default_factory=dict)
