"""A lease: what was asked for, and how far it has come."""

from dataclasses import dataclass, replace
from enum import StrEnum

from sublet.model.plan import Plan
from sublet.model.shape import Shape
from sublet.model.stack import Stack
from sublet.model.term import Term


class OnPreempt(StrEnum):
    """What a booking may do to queued work that is in its way."""

    FREEZE = "freeze"
    REQUEUE = "requeue"
    NEVER = "never"


class State(StrEnum):
    QUEUED = "queued"
    PLANNED = "planned"
    STARTING = "starting"
    RUNNING = "running"
    PAUSED = "paused"
    STUCK = "stuck"
    ENDING = "ending"
    DONE = "done"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self in _FINAL


_FINAL = {State.DONE, State.FAILED, State.EXPIRED, State.CANCELLED}
_WAITING = {State.QUEUED, State.PLANNED}
_UNDER_WAY = {State.STARTING, State.RUNNING, State.PAUSED, State.STUCK, State.ENDING}

# A host reports where a lease stands, not each move, so a lease may skip states.
TRANSITIONS: dict[State, set[State]] = {
    State.QUEUED: {State.STARTING, State.FAILED, State.CANCELLED},
    State.PLANNED: _UNDER_WAY | _FINAL,
    State.STARTING: _UNDER_WAY | _WAITING | _FINAL,
    State.RUNNING: (_UNDER_WAY - {State.STARTING}) | _WAITING | _FINAL,
    State.PAUSED: _UNDER_WAY | _WAITING | _FINAL,
    State.STUCK: _UNDER_WAY | _WAITING | _FINAL,
    State.ENDING: {State.STUCK} | _WAITING | _FINAL,
}


class Cause(StrEnum):
    """Why an attempt ends."""

    STACK = "stack"
    """Its main step has ended, or a failure is being rolled back."""
    TIME = "time"
    MEMORY = "memory"
    CANCELLED = "cancelled"
    MOVED = "moved"
    MISSED = "missed"
    """Its time came and went without a start."""
    REBOOT = "reboot"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class Ending:
    cause: Cause
    at_ms: int
    term_end_ms: int
    """When the lease would have ended. A step that fails to come down is kept for repair until then."""
    worked_ms: int = 0
    detail: str | None = None


@dataclass(frozen=True, slots=True)
class Request:
    """All that the planner knows of a lease. Ids rise in order of arrival."""

    id: int
    shape: Shape
    term: Term
    on_preempt: OnPreempt = OnPreempt.NEVER
    owner: str = ""
    name: str = ""
    ahead_ms: int = 0
    """How long before its start a booking begins the steps that need no leased cores."""

    def __str__(self) -> str:
        return f"lease {self.id} ({self.name})" if self.name else f"lease {self.id}"


@dataclass(frozen=True, slots=True)
class Grant:
    """What a host gave to one part: CPUs as the kernel lists them, and GPUs by index."""

    part: int
    cpus: str
    gpus: tuple[int, ...] = ()


@dataclass(frozen=True, slots=True)
class Lease:
    request: Request
    stack: Stack
    state: State
    submitted_ms: int
    limits_memory: bool = False
    plan: Plan | None = None
    attempt: int = 0
    """Rises whenever the lease is sent to a host, so that a late report cannot settle a newer attempt."""
    sent: bool = False
    """The current attempt is with its host, which alone can say that it is over."""
    is_frozen: bool = False
    ending: Ending | None = None
    is_released: bool = False
    """Its host has confirmed that it holds no cores, memory or GPUs. Steps may still be coming down."""
    has_claims: bool = True
    grants: tuple[Grant, ...] = ()
    started_ms: int | None = None
    ended_ms: int | None = None
    exit_code: int | None = None
    reason: str | None = None

    @property
    def id(self) -> int:
        return self.request.id

    @property
    def term(self) -> Term:
        return self.request.term

    def became(self, state: State) -> "Lease":
        if state is not self.state and state not in TRANSITIONS.get(self.state, ()):
            raise AssertionError(f"{self.request} cannot go from {self.state} to {state}")
        return replace(self, state=state)

    def with_term(self, term: Term) -> "Lease":
        return replace(self, request=replace(self.request, term=term))
