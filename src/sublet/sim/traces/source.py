"""The text of a trace, gzipped or not, in whichever encoding and with whichever line ends."""

import gzip
import io
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path

from sublet.model.errors import BadInput
from sublet.model.text import encoding_of
from sublet.model.units import GIB, format_size

SIZE_MAX = 2 * GIB
LINES_MAX = 20_000_000
LINE_MAX = 1_000_000

_CHUNK = 1 << 18
_GZIP_MARK = b"\x1f\x8b"
_DECLARED_ENCODING = re.compile(
    rb"<\?xml[^>]*encoding\s*=\s*[\"'](iso-8859-[1-9]|iso-8859-1[3-6]|latin-?1|windows-125[0-8])[\"']", re.I
)


class Source:
    """A file that is read once, since it may be a pipe. Its `head` is there to tell its format by."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self.path = path
        self.head = next(chunks, "")
        self.chunks = chain([self.head], chunks)

    @property
    def is_xml(self) -> bool:
        return self.head.lstrip().startswith("<")

    def numbered_lines(self) -> Iterator[tuple[int, str]]:
        return enumerate(chain.from_iterable(self._lines_by_chunk()), 1)

    def _lines_by_chunk(self) -> Iterator[list[str]]:
        unfinished, number = "", 1
        for chunk in self.chunks:
            lines = (unfinished + chunk).split("\n")
            if len(lines[0]) > LINE_MAX:
                raise broken(self.path, number, f"a line is at most {LINE_MAX:,} characters long")
            unfinished = lines.pop()
            number += len(lines)
            yield lines
        yield [unfinished]


def broken(path: Path, line: int, cause: str) -> BadInput:
    return BadInput(f"{path}, line {line}: {cause}{'' if cause.endswith(('.', '?')) else '.'}")


@contextmanager
def opened(path: Path) -> Iterator[Source]:
    with closing(_chunks(path)) as chunks:
        yield Source(path, chunks)


def _chunks(path: Path) -> Generator[str, None, None]:
    size = lines = 0
    try:
        with ExitStack() as files:
            data: io.BufferedReader | gzip.GzipFile = files.enter_context(path.open("rb"))
            if data.peek(2).startswith(_GZIP_MARK):
                data = files.enter_context(gzip.GzipFile(fileobj=data))
            start = data.peek(200)
            declared = _DECLARED_ENCODING.match(start)
            encoding = declared[1].decode() if declared else encoding_of(start)
            text = files.enter_context(io.TextIOWrapper(data, encoding, errors="replace"))
            while chunk := text.read(_CHUNK):
                size += len(chunk)
                lines += chunk.count("\n")
                if size > SIZE_MAX or lines > LINES_MAX:
                    raise BadInput(
                        f"{path} is too long. Unpacked, a trace is at most {format_size(SIZE_MAX)} "
                        f"and {LINES_MAX:,} lines, so split it."
                    )
                yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is cut short or damaged: {error}. Copy it again.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
