"""What a lease asks for."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from sublet.model.errors import BadInput, quoted

GPU = "gpu"

Counters = tuple[tuple[str, int], ...]
"""Things that are only counted, by name: GPUs or disk on a host, or licences for the whole pool."""

Labels = tuple[tuple[str, str], ...]


def parse_counter_name(text: str) -> str:
    if text.lower() == GPU:
        raise BadInput("GPUs are not a named counter. Give them with -G, or as gpus in sublet.toml.")
    if not re.fullmatch(r"[A-Za-z][\w.-]{0,63}", text):
        raise BadInput(f"{quoted(text)} is not a counter's name. Use a word, such as disk or matlab.")
    return text


@dataclass(frozen=True, slots=True)
class Part:
    """CPUs, memory and counters on one host. CPUs are hardware threads."""

    cpus: int = 1
    dedicated: bool = False
    memory_bytes: int = 0
    counters: Counters = ()

    @property
    def gpus(self) -> int:
        return dict(self.counters).get(GPU, 0)


@dataclass(frozen=True, slots=True)
class Shape:
    """Parts that start together, each on a host of its own unless `pack` lets them share."""

    parts: tuple[Part, ...]
    pack: bool = False
    host: str | None = None
    labels: Labels = ()
    cells: tuple[tuple[str, int], ...] = ()
    """The only cell for each part, by host and number, if there is no choice."""

    @property
    def cpus(self) -> int:
        return sum(part.cpus for part in self.parts)

    @property
    def memory_bytes(self) -> int:
        return sum(part.memory_bytes for part in self.parts)

    @property
    def gpus(self) -> int:
        return sum(part.gpus for part in self.parts)


class Image(NamedTuple):
    """What each host must have received before a lease can run there."""

    name: str
    size_bytes: int
