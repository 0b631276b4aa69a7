"""A lease in words."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sublet.model.left_out import left_out_sentences
from sublet.model.units import counted, format_amount, format_duration, format_size

if TYPE_CHECKING:
    from sublet.protocol.views import LeaseView, PartsView

_NAMED_MAX = 4
_IF_IN_THE_WAY = {
    "freeze": "a booking may freeze it for a while",
    "save": "a booking may save it to disk for a while",
    "requeue": "a booking may stop it, and it then starts again",
    "never": "it is never paused",
}


def shape(lease: LeaseView) -> str:
    groups = (lease["shape"], *lease["shape"]["also"])
    return "; and ".join(_parts(each, is_enforced=lease["limits_memory"]) for each in groups)


def _parts(asked: PartsView, *, is_enforced: bool) -> str:
    memory = f"{format_size(asked['memory_bytes'])} of memory"
    cpus = {"dedicated": asked["dedicated_cpus"], "shared": asked["cpus"] - asked["dedicated_cpus"]}
    amounts = [
        " and ".join(counted(count, f"{kind} CPU") for kind, count in cpus.items() if count),
        memory if is_enforced and not asked["huge_bytes"] else f"{memory} (not enforced)",
        *([f"{format_size(asked['huge_bytes'])} in pages"] if asked["huge_bytes"] else []),
        *([counted(asked["gpus"], f"{asked['gpu_model'] or ''} GPU".strip())] if asked["gpus"] else []),
        *(f"{format_amount(count)} of {name}" for name, count in asked["counters"].items()),
    ]
    return (f"{asked['parts']} parts, each " if asked["parts"] > 1 else "") + ", ".join(amounts)


def charge(lease: LeaseView) -> str | None:
    asked = sum(each["cpus"] * each["parts"] for each in (lease["shape"], *lease["shape"]["also"]))
    charged = sum(part["charged_cpus"] or 0 for part in lease["parts"])
    return f"Cores are leased whole, so it takes {charged} CPUs." if charged > asked else None


def isolation(lease: LeaseView) -> str | None:
    known = [part["is_isolated"] for part in lease["parts"] if part["is_isolated"] is not None]
    if not known:
        return None
    if all(known):
        return "The rest of the system is kept off its cores."
    return "Other leases are kept off its dedicated cores, but processes outside Sublet may run there."


def term(lease: LeaseView) -> str:
    duration, grace = format_duration(lease["duration_ms"]), format_duration(lease["grace_ms"])
    if lease["open_ended"]:
        return f"{duration}, and longer while there is room"
    if lease["least_ms"]:
        return f"from {format_duration(lease['least_ms'])} to {duration}, as fits"
    if lease["kind"] in ("queued", "by"):
        return f"at most {duration}"
    return f"{duration}, with TERM {grace} before the end" if lease["steps"] else duration


def if_in_the_way(lease: LeaseView) -> str | None:
    return _IF_IN_THE_WAY[lease["on_preempt"]] if lease["kind"] in ("queued", "by") else None


def standing(lease: LeaseView) -> str:
    """Where a lease stands, in a sentence."""
    name, state = f"Lease {lease['id']}", lease["state"]
    if state in ("planned", "starting") and lease["kind"] == "by":
        return f"{name} will finish by {lease['deadline']}, and is planned to start at {lease['start']}."
    if state == "planned" or (state == "starting" and lease["kind"] != "queued"):
        return f"{name} is booked from {lease['start']} to {lease['end']}."
    if state == "queued":
        return f"{name} is queued" + (f", to start at about {lease['start']}." if lease["start"] else ".")
    if state == "running":
        return f"{name} is running until {lease['end']}."
    if state == "ending":
        return f"{name} is ending, by {lease['end']} at the latest."
    if state in ("paused", "stuck"):
        return f"{name} is {state}. {lease['reason'] or ''}".strip()
    return f"{name} is {state}."


def submitted(lease: LeaseView) -> str:
    if lease["is_maintenance"]:
        hosts = ", ".join(dict.fromkeys(part["host"] or "" for part in lease["parts"]))
        return f"{standing(lease)} No other lease runs on {hosts} then."
    limits = "; ".join(filter(None, (shape(lease), term(lease), if_in_the_way(lease))))
    price = f"Price: {lease['price']:,.2f}." if lease["price"] else None
    risk = lease["risk"] and f"It is at risk, because {lease['risk']}."
    remarks = (charge(lease), price, lease["reason"], risk, *_left_out(lease))
    return " ".join(filter(None, (standing(lease), f"Limits: {limits}.", *remarks)))


def _left_out(lease: LeaseView) -> list[str]:
    sentences = left_out_sentences(lease["left_out"].items(), some)
    return (
        sentences
        if len(sentences) <= _NAMED_MAX
        else [*sentences[:_NAMED_MAX], "Other hosts are left out too."]
    )


def some(names: list[str]) -> str:
    more = len(names) - _NAMED_MAX
    return ",".join(names[:_NAMED_MAX]) + (f" and {more} more" if more > 0 else "")


def series(members: list[LeaseView]) -> str:
    last, rule = members[-1], members[-1]["every"] or ""
    more = "" if "COUNT=" in rule or "UNTIL=" in rule else " Later ones are booked as they come near."
    return (
        f"Series {last['series']} has {counted(len(members), 'booking')}, the last at {last['start']}.{more}"
    )
