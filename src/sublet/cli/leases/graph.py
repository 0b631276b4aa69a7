"""A stack as text: a row for each step, with a line down the margin from each to those that need it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sublet.protocol.facts import needs_in_order, step_detail

if TYPE_CHECKING:
    from sublet.protocol.views.leases import LeaseView

# Past this many lines side by side, naming each step's needs is easier to read.
_LANES_MAX = 8


def rows(lease: LeaseView) -> list[tuple[str, str, str, str]]:
    nodes = {node["name"]: node for node in lease["stack"]["graph"]}
    needs = needs_in_order(lease)
    order = list(needs)
    margins = _margins(order, needs)
    width = max(map(len, margins), default=0)
    is_drawn = width <= 2 * _LANES_MAX
    return [
        (
            f"{margin:{width}} {name}"
            if is_drawn
            else name + (f" < {', '.join(needs[name])}" if needs[name] else ""),
            lease["steps"][name]["state"],
            nodes[name]["type"] + (" (main)" if nodes[name]["role"] == "main" else ""),
            step_detail(nodes[name], lease["steps"][name]),
        )
        for name, margin in zip(order, margins, strict=True)
    ]


def _margins(order: list[str], needs: dict[str, list[str]]) -> list[str]:
    """Each step keeps a lane until the last step that needs it, and a row joins the lanes that it needs."""
    last_use = {need: name for name in order for need in needs[name]}
    lanes: list[str | None] = []
    margins = []
    for name in order:
        joined = [index for index, lane in enumerate(lanes) if lane in needs[name]]
        ending = [index for index in joined if last_use[lanes[index] or ""] == name]
        own = next(iter(ending or [index for index, lane in enumerate([*lanes, None]) if lane is None]))
        lanes += [None] * (own + 1 - len(lanes))
        left, right = min([own, *joined]), max([own, *joined])
        cells = []
        for index, lane in enumerate(lanes):
            if index in joined and index != own:
                shapes = "╰┴╯" if index in ending else "├┼┤"
                cell = shapes[(index > left) + (index == right)]
            else:
                cell = "●" if index == own else "│" if lane else "─" if left < index < right else " "
            cells.append(cell + ("─" if left <= index < right else " "))
        margins.append("".join(cells).rstrip())
        lanes = [None if index in ending else lane for index, lane in enumerate(lanes)]
        lanes[own] = name if name in last_use else None
    return margins
