"""Where a shape can go. Leases of one shape share a Demand, so this is worked out once for them all."""

from collections.abc import Iterator
from functools import reduce
from operator import add

from sublet.model.host import CellId, Host
from sublet.model.shape import Part, Shape
from sublet.planner.ledger import Ledger, Placement, earliest, free_until
from sublet.planner.timeline import FOREVER

_LONG_AFTER_ALL_CLAIMS = FOREVER // 2
_PLACEMENTS_REMEMBERED = 4096


def suits(host: Host, shape: Shape) -> bool:
    return shape.host in (None, host.name) and set(shape.labels) <= set(host.labels)


class Demand:
    def __init__(self, shape: Shape, ledger: Ledger) -> None:
        self._shape = shape
        self._ledger = ledger
        self._placements: dict[tuple[CellId, ...], Placement] = {}
        choices = {part: self._choices_for(part) for part in dict.fromkeys(shape.parts)}
        self._choices = [choices[part] for part in shape.parts]
        self._distinct_choices = list(choices.values())
        self.is_possible = any(self.fitting(_LONG_AFTER_ALL_CLAIMS, _LONG_AFTER_ALL_CLAIMS + 1))
        self.least_units = sum(min((one.cores[0][1] for one in each), default=0) for each in self._choices)
        self.resources = {one: None for each in choices.values() for at in each for one, _ in at.draws}

    def _choices_for(self, part: Part) -> list[Placement]:
        """The part in each cell that could hold it when empty."""
        cells = (
            CellId(host.name, number)
            for host in self._ledger.hosts
            if suits(host, self._shape)
            for number in range(len(host.cells))
        )
        placements = (self._ledger.place(part, cell) for cell in cells)
        return [each for each in placements if earliest(each.draws, _LONG_AFTER_ALL_CLAIMS, 1) < FOREVER]

    def at(self, cells: tuple[CellId, ...]) -> Placement:
        try:
            return self._placements[cells]
        except KeyError:
            if len(self._placements) >= _PLACEMENTS_REMEMBERED:
                self._placements.clear()
            placement = reduce(add, map(self._ledger.place, self._shape.parts, cells))
            self._placements[cells] = placement
            return placement

    def fitting(self, start: int, end: int) -> Iterator[Placement]:
        """Placements with room over an interval: each cell for one part, or the first fit of many."""
        if len(self._choices) == 1:
            for choice in self._choices[0]:
                if free_until(choice.draws, start, end) == end:
                    yield choice
        elif placement := self._first_fit(start, end):
            yield placement

    def _first_fit(self, start: int, end: int) -> Placement | None:
        placed = Placement((), (), ())
        for choices in self._choices:
            taken = set() if self._shape.pack else {cell.host for cell in placed.cells}
            grown = (placed + choice for choice in choices if choice.cells[0].host not in taken)
            found = next((each for each in grown if free_until(each.draws, start, end) == end), None)
            if found is None:
                return None
            placed = found
        return placed

    def earliest(self, after: int, duration: int) -> tuple[int, Placement]:
        """The first start from `after` on, and where. The shape must be possible."""
        if len(self._choices) == 1:
            return _soonest(self._choices[0], after, duration)
        while True:
            after = max(_soonest(choices, after, duration)[0] for choices in self._distinct_choices)
            if placement := self._first_fit(after, after + duration):
                return after, placement
            after = self.next_change(after)

    def next_change(self, after: int) -> int:
        return min(resource.next_change(after) for resource in self.resources)

    def shortages(self, start: int, end: int) -> Iterator[Placement]:
        """Each cell that the shape could use, loaded with as many of its parts as might go there."""
        for choices in self._distinct_choices:
            copies = sum(each is choices for each in self._choices) if self._shape.pack else 1
            for choice in choices:
                loaded = reduce(add, [choice] * copies)
                if free_until(loaded.draws, start, end) < end:
                    yield loaded


def _soonest(choices: list[Placement], after: int, duration: int) -> tuple[int, Placement]:
    best, where = FOREVER, choices[0]
    for choice in choices:
        start = earliest(choice.draws, after, duration)
        if start < best:
            best, where = start, choice
            if start == after:
                break
    return best, where
