"""For how long a lease runs, and from when."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    QUEUED = "queued"
    NOW = "now"
    AT = "at"
    BY = "by"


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
    """The promise of an `at` or `now` booking."""
    grace: Grace = Grace()
    open_ended: bool = False
    """The owner gave no duration, so the lease is extended for as long as that breaks no promise."""
    earliest_ms: int = 0
    deadline_ms: int | None = None
    """A `by` booking has its whole duration between these two, whenever suits the planner."""
    least_ms: int | None = None
    """It would rather have this much, or anything up to its duration, than wait or be refused."""

    @property
    def is_booking(self) -> bool:
        return self.kind is not Kind.QUEUED

    @property
    def is_fixed(self) -> bool:
        return self.start_ms is not None

    @property
    def grace_ms(self) -> int:
        grace = self.grace
        return min(grace.limit_ms, self.duration_ms // 10) if grace.scales else grace.limit_ms

    @property
    def claimed_ms(self) -> int:
        """A fixed term's grace lies inside it, so bookings can touch. Any other's comes on top."""
        return self.duration_ms + self.grace_ms if self.start_ms is None else self.duration_ms
