"""What a lease runs. A lone command is a stack of one step."""

from dataclasses import dataclass, field
from enum import StrEnum

MAIN = "main"


class StepState(StrEnum):
    WAITING = "waiting"
    WORKING = "working"
    UP = "up"
    PAUSED = "paused"
    FAILED = "failed"
    DOWN = "down"


class Input(StrEnum):
    """A command's standard input: empty, still being sent by a client, or sent in full."""

    NONE = "none"
    OPEN = "open"
    CLOSED = "closed"


@dataclass(frozen=True, slots=True)
class Command:
    argv: tuple[str, ...]
    folder: str = "/"
    environment: dict[str, str] = field(default_factory=dict, repr=False)
    umask: int = 0o022


@dataclass(frozen=True, slots=True)
class Step:
    """The main step runs on every part, and its exit ends the lease. Others run on part 0."""

    name: str
    command: Command
    input: Input = Input.NONE
    state: StepState = StepState.WAITING
    exit_code: int | None = None
    signal: int | None = None
    """The last signal that its owner has asked to send it."""

    @property
    def is_main(self) -> bool:
        return self.name == MAIN

    @property
    def is_over(self) -> bool:
        return self.state in (StepState.DOWN, StepState.FAILED)


Stack = tuple[Step, ...]
