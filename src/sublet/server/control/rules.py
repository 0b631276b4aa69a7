"""A site's defaults and limits, and the lease that they make of a request."""

from collections.abc import Collection
from dataclasses import dataclass

from sublet.model.errors import BadInput
from sublet.model.host import Host
from sublet.model.lease import Lease, OnPreempt, Request, State
from sublet.model.policy import Policy
from sublet.model.shape import GPU, Part, Shape
from sublet.model.term import Grace, Kind, Term
from sublet.model.times import Moment, stamp
from sublet.model.units import MIB, MINUTE, format_duration
from sublet.protocol.requests import LeaseRequest, ShapeRequest
from sublet.server.control.definitions import check_shares, stack_of
from sublet.stack.core.declaration import Catalogue

# Typing and sending a request takes time, so a start that has only just passed means now.
_JUST_PASSED_MS = MINUTE
_NAME_MAX = 32


@dataclass(frozen=True, slots=True)
class Defaults:
    time_ms: int
    max_time_ms: int
    grace_ms: int
    pause_ms: int
    on_preempt: OnPreempt
    memory_per_cpu_bytes: int | None


@dataclass(frozen=True, slots=True)
class Rules:
    policy: Policy
    defaults: Defaults
    gpu_defaults: Defaults
    catalogue: Catalogue

    def defaults_for(self, shape: Shape) -> Defaults:
        return self.gpu_defaults if any(part.gpus for part in shape.parts) else self.defaults


def new_lease(
    rules: Rules, hosts: Collection[Host], asked: LeaseRequest, lease: int, owner: str, now: int
) -> Lease:
    shape = shape_of(rules, hosts, asked.shape)
    defaults = rules.defaults_for(shape)
    term = Term(
        Kind(asked.kind),
        asked.duration_ms or min(defaults.time_ms, defaults.max_time_ms),
        None if asked.start is None else start_of(asked.start, now),
        Grace(defaults.grace_ms, scales=True) if asked.grace_ms is None else Grace(asked.grace_ms),
        open_ended=asked.duration_ms is None,
    )
    check_term(term, defaults)
    on_preempt = asked.on_preempt or (OnPreempt.NEVER if term.is_booking else defaults.on_preempt)
    stack = stack_of(rules.catalogue, asked)
    check_shares(stack, shape)
    if term.open_ended and stack.main is None:
        raise BadInput("A lease with no main step stays up for its term, so it needs a time.", field=["time"])
    program = asked.command.argv[0].rpartition("/")[2][:_NAME_MAX] if asked.command else ""
    ahead_ms = stack.ahead_ms if term.is_booking else 0
    return Lease(
        Request(lease, shape, term, on_preempt, owner, asked.name or program, ahead_ms),
        stack,
        State.PLANNED if term.is_booking else State.QUEUED,
        submitted_ms=now,
        limits_memory=asked.shape.memory_bytes is not None,
    )


def shape_of(rules: Rules, hosts: Collection[Host], asked: ShapeRequest) -> Shape:
    defaults = rules.gpu_defaults if asked.gpus else rules.defaults
    memory = asked.memory_bytes or asked.cpus * (defaults.memory_per_cpu_bytes or _half_a_share(hosts))
    part = Part(asked.cpus, asked.dedicated, memory, ((GPU, asked.gpus),) if asked.gpus else ())
    return Shape((part,) * asked.parts, asked.pack, asked.host, tuple(sorted(asked.labels.items())))


def _half_a_share(hosts: Collection[Host]) -> int:
    """Memory for each CPU such that a full host uses half of its own, which leaves room to freeze it all."""
    share = min((cell.memory_bytes // cell.cpus // 2 for host in hosts for cell in host.cells), default=0)
    return share - share % MIB


def start_of(moment: Moment, now: int) -> int:
    start = moment.resolve(now)
    if start < now - _JUST_PASSED_MS:
        raise BadInput(f"{stamp(start)} is in the past. Give a later time, or now.", code="past")
    return max(start, now)


def check_length(length_ms: int, defaults: Defaults) -> None:
    if length_ms > defaults.max_time_ms:
        raise BadInput(
            f"{format_duration(length_ms)} is longer than this pool's maximum of "
            f"{format_duration(defaults.max_time_ms)}, which is defaults.max_time in sublet.toml.",
            code="too_long",
        )


def check_term(term: Term, defaults: Defaults) -> None:
    check_length(max(term.duration_ms, term.grace_ms), defaults)
    if term.is_booking and term.grace_ms >= term.duration_ms:
        raise BadInput(
            f"A booking's grace period lies inside its term, so {format_duration(term.grace_ms)} of grace "
            f"leaves nothing of {format_duration(term.duration_ms)}. Give a shorter --grace."
        )
