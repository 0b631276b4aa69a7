"""What the agent's logic is told, and what it tells its shell to do."""

from dataclasses import dataclass

from sublet.host.logic.workload import TaskId, Workload
from sublet.model.lease import Grant
from sublet.model.stack import Step
from sublet.protocol.orders import Attempt, Desired


@dataclass(frozen=True, slots=True)
class Ready:
    """A task's process is confined, and waits for its command."""

    attempt: Attempt
    task: TaskId


@dataclass(frozen=True, slots=True)
class Exited:
    attempt: Attempt
    task: TaskId
    at_ms: int
    exit_code: int | None
    out_of_memory: bool = False
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Drained:
    """Every process that the attempt started has ended."""

    attempt: Attempt


@dataclass(frozen=True, slots=True)
class OverMemory:
    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Broken:
    """An instruction failed."""

    attempt: Attempt
    error: str


@dataclass(frozen=True, slots=True)
class Cleared:
    """Nothing of a killed attempt is left."""

    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Tick:
    pass


AttemptEvent = Ready | Exited | Drained | OverMemory | Broken | Cleared
Event = Desired | Tick | AttemptEvent


@dataclass(frozen=True, slots=True)
class Record:
    attempt: Attempt
    workload: Workload


@dataclass(frozen=True, slots=True)
class Terminate:
    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Kill:
    """Answered by Cleared."""

    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Freeze:
    attempt: Attempt


@dataclass(frozen=True, slots=True)
class Pin:
    attempt: Attempt
    grants: tuple[Grant, ...]


@dataclass(frozen=True, slots=True)
class Thaw:
    attempt: Attempt


@dataclass(frozen=True, slots=True)
class CloseInput:
    attempt: Attempt
    step: str


@dataclass(frozen=True, slots=True)
class Launch:
    attempt: Attempt
    step: Step
    part: int
    hosts: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Signal:
    attempt: Attempt
    task: TaskId
    number: int


@dataclass(frozen=True, slots=True)
class Prepare:
    """Answered by Ready."""

    attempt: Attempt
    task: TaskId


@dataclass(frozen=True, slots=True)
class Forget:
    attempt: Attempt


Instruction = (
    Record | Terminate | Kill | Freeze | Pin | Thaw | CloseInput | Launch | Signal | Prepare | Forget
)

ORDER: tuple[type[Instruction], ...] = (
    Record, Terminate, Kill, Freeze, Pin, Thaw, CloseInput, Launch, Signal, Prepare, Forget,
)  # fmt: skip
"""Intent is journalled first, and cores are vacated before anything is let onto them."""
