"""The bodies of API answers. Times are RFC 3339 in UTC, also inside messages."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

Certainty = Literal["guaranteed", "estimated", "actual"]
Fate = Literal["moves", "finishes", "is requeued", "is saved", "migrates", "loses"]
HostState = Literal["up", "unknown", "lost", "skewed", "draining", "drained"]


class Slot(TypedDict):
    start: str
    end: str


class Error(TypedDict):
    code: str
    message: str
    alternatives: list[Slot]
    field: NotRequired[list[str | int]]


class ErrorView(TypedDict):
    error: Error


class PartView(TypedDict):
    """Its host once it is placed, and its CPUs and GPUs once it has started."""

    host: str | None
    cpus: str | None
    gpus: list[int]
    dedicated_cpus: str | None
    charged_cpus: int | None
    nodes: list[int]
    page_bytes: int | None
    is_isolated: bool | None


class PartsView(TypedDict):
    cpus: int
    dedicated: bool
    memory_bytes: int
    gpus: int
    counters: dict[str, int]
    parts: int
    dedicated_cpus: int
    huge_bytes: int
    gpu_model: str | None


class ShapeView(PartsView):
    also: list[PartsView]
    pack: bool


class StepView(TypedDict):
    state: str
    exit_code: NotRequired[int]
    was_stopped: NotRequired[bool]
    outputs: NotRequired[dict[str, object]]
    error: NotRequired[str]


class NodeView(TypedDict):
    name: str
    type: str
    needs: list[str]
    role: str
    action: str | None
    attempt: int


class StackView(TypedDict):
    graph: list[NodeView]
    is_busy: bool
    is_changing: bool
    change_error: str | None


class SaveView(TypedDict):
    host: str
    size_bytes: int


class MigrationView(TypedDict):
    to: str
    since: str


class LeaseView(TypedDict):
    id: int
    name: str | None
    owner: str
    kind: str
    state: str
    start: str | None
    end: str | None
    parts: list[PartView]
    exit_code: int | None
    reason: str | None
    steps: dict[str, StepView]
    stack: StackView
    start_is: Certainty | None
    submitted: str
    started: str | None
    pauses: list[Slot]
    attempt: int
    shape: ShapeView
    limits_memory: bool
    duration_ms: int
    open_ended: bool
    grace_ms: int
    on_preempt: str
    command: list[str] | None
    worked_ms: int
    least_ms: int | None
    not_before: str | None
    deadline: str | None
    series: int | None
    every: str | None
    within: int | None
    after: list[int]
    project: str | None
    priority: int
    price: float
    is_maintenance: bool
    if_idle: str | None
    """sublet if its owner lends it, or what the site does if it is never used: lend or release."""
    is_lent: bool
    borrows_from: list[int]
    held_ms: int
    """Like `worked_ms`, but over all its attempts."""
    used_ms: int
    """The part of that in which its owner had something running in it."""
    lent_ms: int
    risk: str | None
    """Why its promise may not be kept."""
    left_out: dict[str, str]
    """The hosts on which it cannot run, each with the cause."""
    save: SaveView | None
    """Where its guest lies while it is saved."""
    migration: MigrationView | None
    migration_error: str | None
    """Why its guest stayed where it was, if the latest migration failed."""
    is_private: bool
    """It is someone else's, so its command, steps, reason and exit code are left out."""


class MoveView(TypedDict):
    step: str
    action: Literal["keep", "add", "update", "replace", "remove"]
    why: str
    old_first: bool


class RevisionView(TypedDict):
    plan: list[MoveView]
    lease: LeaseView


class ExecView(TypedDict):
    step: str
    lease: LeaseView


class WhyView(TypedDict):
    id: int
    state: str
    reason: str
    start: str | None
    start_is: Certainty | None
    blockers: list[int]


class Amounts(TypedDict):
    cpus: int
    memory_bytes: int
    gpus: int


class InventoryView(TypedDict):
    vcpu_capacity: int
    vcpu_free: int
    vcpu_max_unit: int
    vcpu_reserved: int
    pcpu_free: int


class CoreView(TypedDict):
    cpus: str
    state: Literal["dedicated", "shared", "free"]
    lease: int | None


class CellView(TypedDict):
    """Cells of one node show the same memory."""

    node: int | None
    set: str
    cpus: str
    threads_per_core: int
    slowness: int
    ratio: float
    isolates: bool
    memory_bytes: int
    huge_pages: dict[str, int]
    cores: list[CoreView]
    inventory: InventoryView


class GpuModelView(TypedDict):
    model: str
    node: int | None
    count: int


class HostView(Amounts):
    name: str
    state: HostState
    reason: str | None
    """Why it is not up."""
    clock_skew_ms: int | None
    trouble: str | None
    """The last fault that its agent met."""
    shared_folders: list[str]
    runs_vms: bool
    cores: int
    labels: dict[str, str]
    counters: dict[str, int]
    used: Amounts
    dedicated_cpus: str
    leases: list[int]
    gpu_models: list[GpuModelView]
    cells: list[CellView]
    inventory: InventoryView


class ConfigView(TypedDict):
    file: str
    is_current: bool
    settings: dict[str, object]


class ServerView(TypedDict):
    pid: int
    version: str
    home: str
    started: str
    is_shared: bool
    is_leader: bool
    epoch: int
    leader: str | None
    servers: list[str]
    fingerprint: str | None
    problem: str | None
    """Why it cannot serve just now. The role and the epoch are then the last that it knew."""
    user: str
    """Who is asking."""
    is_admin: bool


class InvitationView(TypedDict):
    command: str
    name: str | None
    token: str
    servers: list[str]
    fingerprint: str
    expires: str


class JoinedView(TypedDict):
    name: str


class EffectView(TypedDict):
    """What a drain does to one lease."""

    lease: int
    name: str | None
    owner: str
    fate: Fate
    detail: str


class DrainView(TypedDict):
    host: str
    window: int | None
    """The lease that holds the window, once it is booked."""
    effects: list[EffectView]


class UserView(TypedDict):
    name: str
    is_admin: bool
    projects: list[str]
    is_removed: bool


class TokenView(TypedDict):
    id: str
    user: str
    label: str | None
    issued: str
    expires: str | None
    feed: Literal["user", "pool"] | None
    """Whose bookings it shows, if it is the link to a feed."""


class IssuedFeedView(TokenView):
    url: str
    """It is shown only this once."""


class FeedView(TypedDict):
    text: str
    """In iCalendar."""


class IssuedView(TokenView):
    token: str
    """It is shown only this once."""
    servers: list[str]
    fingerprint: str | None


class SignInView(TypedDict):
    url: str
    """It works once."""
    expires: str


class SessionView(TypedDict):
    key: str
    expires: str


class ImageView(TypedDict):
    name: str
    owner: str
    digest: str
    size_bytes: int
    format: str
    disk_bytes: int
    """Its size as a guest sees it."""
    added: str
    is_public: bool
    is_damaged: bool
    source: str | None


class FetchEvent(TypedDict, total=False):
    """One line of a fetch: how far it has come, or at its end the image or the error."""

    received_bytes: int
    size_bytes: int | None
    image: ImageView
    error: Error
    status: int
    """The one that the error would have had as an answer."""


class EventView(TypedDict):
    id: int
    at: str
    author: str
    topic: str
    text: str
    lease: int | None
    host: str | None
    owner: str | None
    detail: str | None


class StepRow(TypedDict):
    name: str
    type: str
    role: str
    state: str
    needs: list[str]
    detail: str


class StoryView(TypedDict):
    """All that a lease's page shows."""

    lease: LeaseView
    why: WhyView
    facts: list[tuple[str, str]]
    """Labels with their values, as `sublet show` prints them."""
    steps: list[StepRow]
    """Each after those that it needs."""
    events: list[EventView]
    """The latest."""
    is_over: bool


class LoadView(TypedDict):
    """The mean amount held in each of the equal columns into which the period is cut."""

    capacity: int
    bookings: list[float]
    queued: list[float]


class UsageView(TypedDict):
    start: str
    now: str
    end: str
    cpus: LoadView
    gpus: LoadView
    users: list[dict[str, str | float | None]]
    """As `sublet usage` gives them, for the leases that ran in the period. Empty for a single host."""
    projects: list[dict[str, str | float | None]]
    is_cut: bool
    """More leases ended in the period than one answer covers, so the earliest are left out."""


class OutputEvent(TypedDict, total=False):
    """One line of an output stream: some output in base64, or the lease as it now stands, or the end."""

    stream: Literal["stdout", "stderr"]
    data: str
    host: str
    offset: str
    """How far each of the lease's hosts has been read."""
    missing: list[str]
    """Hosts that do not answer, and whose output is left out. The `data` says so too."""
    lease: LeaseView
    end: Literal["over", "stopping"]
