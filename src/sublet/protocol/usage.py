"""What users and projects have booked, used and lent."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from sublet.model.units import HOUR
from sublet.protocol.facts import groups_of

if TYPE_CHECKING:
    from sublet.protocol.views.leases import LeaseView


def usage_totals(leases: Sequence[LeaseView], scopes: Sequence[str]) -> list[dict[str, Any]]:
    """The hours and the price of the leases that have run, in a row for each user, project or pair of them.

    Work inside a booking is part of that booking's use, and a borrower is not.
    """
    groups: defaultdict[tuple[str, ...], list[LeaseView]] = defaultdict(list)
    for lease in leases:
        if (lease["started"] or lease["held_ms"]) and lease["within"] is None and not lease["is_maintenance"]:
            names = {"user": lease["owner"], "project": lease["project"] or ""}
            groups[tuple(names[scope] for scope in scopes)].append(lease)
    return [
        {
            **{scope: name or None for scope, name in zip(scopes, names, strict=True)},
            "leases": len(own),
            "cpu_hours": _hours(own, "cpus", "held_ms"),
            "used_cpu_hours": _hours(own, "cpus", "used_ms"),
            "lent_cpu_hours": _hours(own, "cpus", "lent_ms"),
            "gpu_hours": _hours(own, "gpus", "held_ms"),
            "used_gpu_hours": _hours(own, "gpus", "used_ms"),
            "lent_gpu_hours": _hours(own, "gpus", "lent_ms"),
            "price": round(sum(lease["price"] for lease in own), 4),
        }
        for names, own in sorted(groups.items())
    ]


def _hours(
    leases: Sequence[LeaseView],
    amount: Literal["cpus", "gpus"],
    time: Literal["held_ms", "used_ms", "lent_ms"],
) -> float:
    total_ms = sum(
        each[amount] * each["parts"] * lease[time] for lease in leases for each in groups_of(lease)
    )
    return round(total_ms / HOUR, 6)
