"""What became of each job in a replay."""

from enum import StrEnum
from typing import NamedTuple

from sublet.sim.trace import Job


class Doing(StrEnum):
    RUN = "run"
    LOST = "lost"
    """A run that was thrown away by a requeue."""
    FROZEN = "frozen"
    SAVE = "save"
    MIGRATE = "migrate"
    RESTORE = "restore"
    STAGE = "stage"


class Span(NamedTuple):
    kind: Doing
    start_ms: int
    end_ms: int
    hosts: tuple[str, ...]
    """The host of each part in order, or the receivers of a copy."""


class Outcome(NamedTuple):
    job: Job
    spans: list[Span]
    """In order of their starts. A job that was refused has none."""
    refusal: str | None = None
    """The planner's message. Its stamps count from 1970 as the trace counts from 0."""
    price: float = 0.0

    @property
    def runs(self) -> list[Span]:
        return [span for span in self.spans if span.kind is Doing.RUN]
