"""What a host tells the controller. A report states where things stand, so it is safe to repeat."""

from dataclasses import dataclass
from enum import StrEnum

from sublet.model.host import Host
from sublet.model.lease import Grant
from sublet.protocol.orders import Attempt


class Phase(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    ENDING = "ending"
    RELEASED = "released"


class Cause(StrEnum):
    """Why an attempt ends."""

    EXIT = "exit"
    TIME = "time"
    MEMORY = "memory"
    MISSED = "missed"
    """Its time was over before it could be started."""
    REBOOT = "reboot"
    WITHDRAWN = "withdrawn"
    ERROR = "error"


@dataclass(frozen=True, slots=True)
class StepProgress:
    """A step that has been started. Once it `is_over`, an exit code of None is one that was lost."""

    name: str
    is_over: bool = False
    exit_code: int | None = None


@dataclass(frozen=True, slots=True)
class Progress:
    attempt: Attempt
    phase: Phase
    at_ms: int
    """When this was so. For an attempt that is ending, when its work ended."""
    started_ms: int | None = None
    worked_ms: int = 0
    grants: tuple[Grant, ...] = ()
    steps: tuple[StepProgress, ...] = ()
    cause: Cause | None = None
    detail: str | None = None


@dataclass(frozen=True, slots=True)
class Report:
    """The attempts that changed, and the last revision of the desired state that was carried out."""

    host: str
    revision: int
    changed: tuple[Progress, ...]


@dataclass(frozen=True, slots=True)
class Hello:
    """Opens a connection: the host, and every attempt that it has started and not yet forgotten."""

    host: Host
    boot_id: str
    revision: int
    attempts: tuple[Progress, ...]
