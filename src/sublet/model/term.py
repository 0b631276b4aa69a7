"""For how long a lease runs, and from when."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    QUEUED = "queued"
    NOW = "now"
    AT = "at"


@dataclass(frozen=True, slots=True)
class Grace:
    """The time between TERM and KILL. One that `scales` is at most a tenth of the lease's duration."""

    limit_ms: int = 0
    scales: bool = False


@dataclass(frozen=True, slots=True)
class Term:
    kind: Kind
    duration_ms: int
    start_ms: int | None = None
    """A booking's promise. A queued lease has none."""
    grace: Grace = Grace()
    open_ended: bool = False
    """The owner gave no duration, so the lease is extended for as long as that breaks no promise."""

    @property
    def is_booking(self) -> bool:
        return self.start_ms is not None

    @property
    def grace_ms(self) -> int:
        grace = self.grace
        return min(grace.limit_ms, self.duration_ms // 10) if grace.scales else grace.limit_ms

    @property
    def claimed_ms(self) -> int:
        """A booking's grace lies inside its term, so bookings can touch. Queued work's comes on top."""
        return self.duration_ms + self.grace_ms if self.start_ms is None else self.duration_ms
