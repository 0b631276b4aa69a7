"""A workload, whatever file it came from."""

import gzip
import io
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from sublet.model.errors import BadInput
from sublet.model.text import encoding_of

LINE_MAX = 1_000_000
_GZIP_MARK = b"\x1f\x8b"


class Job(NamedTuple):
    """A queued job. The planner is told all of this but `run_ms`."""

    id: str
    arrival_ms: int
    cpus: int
    requested_ms: int
    run_ms: int
    owner: str


@dataclass
class Trace:
    cpus: int
    jobs: list[Job] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)
    """Rows that cannot be used, by reason."""


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a text file, gzipped or not, in whichever encoding and with whichever line ends."""
    number = 0
    try:
        with ExitStack() as files:
            data: io.BufferedReader | gzip.GzipFile = files.enter_context(path.open("rb"))
            if data.peek(2).startswith(_GZIP_MARK):
                data = files.enter_context(gzip.GzipFile(fileobj=data))
            text = io.TextIOWrapper(data, encoding_of(data.peek(4)), errors="replace")
            while line := text.readline(LINE_MAX):
                number += 1
                if len(line) == LINE_MAX:
                    raise BadInput(f"{path}, line {number}: a line is at most {LINE_MAX:,} characters long.")
                yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is cut short or damaged after line {number}: {error}.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
