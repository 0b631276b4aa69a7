"""Which steps are wanted, and which stand on which. During a change, two steps may have one name."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from sublet.model.stack import Revision, Role, Spec, Stage, Step, Values


def reachable(start: str, edges: Callable[[str], Iterable[str]]) -> Iterator[tuple[str, int]]:
    """Everything that can be reached from a step, with its distance, the nearest first."""
    seen, frontier = {start}, deque([(start, 0)])
    while frontier:
        step, distance = frontier.popleft()
        for other in edges(step):
            if other not in seen:
                seen.add(other)
                frontier.append((other, distance + 1))
                yield other, distance + 1


class Graph:
    def __init__(self, steps: Mapping[str, Step], revision: Revision | None) -> None:
        self._steps = steps
        before, after = ({}, {}) if revision is None else (revision.old, revision.new)
        if revision is not None and revision.stage is Stage.REVERTING:
            before, after = after, before
        self.leaving = {key: spec for key, spec in before.items() if key not in after}
        self.wanted: dict[str, Spec] = {
            key: after.get(key, step.spec) for key, step in steps.items() if key not in self.leaving
        }
        self._wanted_ids = {spec.name: key for key, spec in self.wanted.items()}
        self._former_ids = {spec.name: key for key, spec in before.items()}
        self.needs: dict[str, list[str]] = {}
        self.dependents: dict[str, list[str]] = {key: [] for key in steps}
        for key in steps:
            self._link(key, self.wanted.get(key) or self.leaving[key])

    def id_of(self, name: str) -> str | None:
        return self._wanted_ids.get(name)

    def twin(self, key: str) -> str | None:
        """The step that this one replaces, or that replaces it."""
        if not self.leaving:
            return None
        others = self._wanted_ids if key in self.leaving else self._former_ids
        twin = others.get(self._steps[key].spec.name)
        return None if twin == key else twin

    def inputs(self, key: str, spec: Spec) -> Values:
        values: Values = {}
        if spec.wiring.sees_all:
            ancestors = (other for other, _ in reachable(key, self.needs.__getitem__))
            for other in self.wanted if spec.role is Role.EXEC else ancestors:
                step = self._steps[other]
                values |= {f"{step.spec.name}.{name}": value for name, value in step.outputs.items()}
        return values | self._collect(key, spec.wiring.sources, lambda step: step.outputs)

    def down_inputs(self, key: str) -> Values:
        return self._collect(key, self._steps[key].spec.wiring.down_sources, lambda step: step.down_outputs)

    def _collect(self, key: str, sources: dict[str, str], yielded: Callable[[Step], Values]) -> Values:
        values = {}
        for name, source in sources.items():
            step, _, output = source.partition(".")
            other = self._ids_beside(key).get(step)
            if other is not None and output in (outputs := yielded(self._steps[other])):
                values[name] = outputs[output]
        return values

    def _ids_beside(self, key: str) -> dict[str, str]:
        return self._former_ids if key in self.leaving else self._wanted_ids

    def _link(self, key: str, spec: Spec) -> None:
        ids = self._ids_beside(key)
        self.needs[key] = [ids[name] for name in spec.needs if name in ids]
        for need in self.needs[key]:
            self.dependents[need].append(key)
