"""The timeline as the API shows it. It can be large, so its times are milliseconds since 1970."""

from typing import Literal

from typing_extensions import TypedDict

from sublet.protocol.views.hosts import HostState

SpanKind = Literal["run", "frozen", "save", "restore", "stage"]
Span = tuple[SpanKind, str, int, int, float]
"""What a lease does, on which host, from when until when, and the largest share of the host's CPUs, GPUs or
memory that it takes."""


class TimelineHost(TypedDict):
    name: str
    state: HostState
    cpus: int
    gpus: int
    memory_bytes: int
    labels: dict[str, str]


class TimelineLease(TypedDict):
    id: int
    name: str | None
    owner: str
    project: str | None
    kind: str
    state: str
    cpus: int
    gpus: int
    is_maintenance: bool
    is_at_risk: bool
    is_estimate: bool
    is_inside: bool
    """It uses what a booking holds, as work queued in it or on loan."""
    spans: list[Span]
    """Empty while it waits with no estimate."""


class TimelineView(TypedDict):
    now_ms: int
    hosts: list[TimelineHost]
    leases: list[TimelineLease]
    lacks_history: bool
    """More leases have ended in this time than one answer holds, and the earliest are left out."""
