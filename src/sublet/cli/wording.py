"""A lease in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sublet.model.units import counted, format_duration, format_size

if TYPE_CHECKING:
    from sublet.protocol.views import LeaseView

_IF_IN_THE_WAY = {
    "freeze": "a booking may freeze it for a while",
    "requeue": "a booking may stop it, and it then starts again",
    "never": "it is never paused",
}


def shape(lease: LeaseView) -> str:
    asked = lease["shape"]
    memory = f"{format_size(asked['memory_bytes'])} of memory"
    amounts = [
        counted(asked["cpus"], "dedicated CPU" if asked["dedicated"] else "shared CPU"),
        memory if lease["limits_memory"] else f"{memory} (not enforced)",
        *([counted(asked["gpus"], "GPU")] if asked["gpus"] else []),
    ]
    return (f"{asked['parts']} parts, each " if asked["parts"] > 1 else "") + ", ".join(amounts)


def term(lease: LeaseView) -> str:
    duration, grace = format_duration(lease["duration_ms"]), format_duration(lease["grace_ms"])
    if lease["open_ended"]:
        return f"{duration}, and longer while there is room"
    if lease["kind"] == "queued":
        return f"at most {duration}"
    return f"{duration}, with TERM {grace} before the end" if lease["steps"] else duration


def if_in_the_way(lease: LeaseView) -> str | None:
    return _IF_IN_THE_WAY[lease["on_preempt"]] if lease["kind"] == "queued" else None


def standing(lease: LeaseView) -> str:
    """Where a lease stands, in a sentence."""
    name, state = f"Lease {lease['id']}", lease["state"]
    if state == "planned" or (state == "starting" and lease["kind"] != "queued"):
        return f"{name} is booked from {lease['start']} to {lease['end']}."
    if state == "queued":
        return f"{name} is queued" + (f", to start at about {lease['start']}." if lease["start"] else ".")
    if state == "running":
        return f"{name} is running until {lease['end']}."
    if state == "ending":
        return f"{name} is ending, by {lease['end']} at the latest."
    if state in ("paused", "stuck"):
        return f"{name} is {state}. {lease['reason']}"
    return f"{name} is {state}."


def submitted(lease: LeaseView) -> str:
    limits = "; ".join(filter(None, (shape(lease), term(lease), if_in_the_way(lease))))
    return " ".join(filter(None, (standing(lease), f"Limits: {limits}.", lease["reason"])))
