"""The text of a trace, gzipped or not, in whichever encoding and with whichever line ends."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path

from sublet.model.errors import BadInput
from sublet.model.text import GZIP_MARK, encoding_of
from sublet.model.units import GIB, MIB, format_size

SIZE_MAX = 2 * GIB
LINES_MAX = 20_000_000
LINE_MAX = 1_000_000
TITLE_ROWS_MAX = 20
GROWTH_MAX = 500
"""Of a gzipped file past its first 32M."""

JOB_ID = re.compile(r"job[ _]?id", re.IGNORECASE)

_ROW = re.compile(r"^[^\S\n]*[^\s;#].*", re.MULTILINE)
_CONTENT = re.compile(r"\s*(<|[+-]?[0-9])")
_NUMBERS_IN_A_ROW = 8
_GROWTH_FREE = 32 * MIB
_CHUNK = 1 << 18
_DECLARED_ENCODING = re.compile(
    rb"<\?xml[^>]*encoding\s*=\s*[\"'](iso-8859-[1-9]|iso-8859-1[3-6]|latin-?1|windows-125[0-8])[\"']", re.I
)


class Source:
    """A file that is read once, since it may be a pipe. Its `head` is there to tell its format by."""

    def __init__(self, path: Path, chunks: Iterator[str]) -> None:
        self.path = path
        self.head = _without_titles(next(chunks, ""))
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


def first_rows(head: str) -> list[re.Match[str]]:
    """Lines that are neither blank nor comments."""
    return list(islice(_ROW.finditer(head), TITLE_ROWS_MAX + 1))


def _without_titles(head: str) -> str:
    """Lines of words above the first row or tag become blank, so the others keep their numbers."""
    rows = first_rows(head)
    titles = list(takewhile(lambda row: _is_a_title(row[0]), rows))
    if len(titles) < len(rows) and _CONTENT.match(rows[len(titles)][0]):
        for title in reversed(titles):
            head = head[: title.start()] + head[title.end() :]
    return head


def _is_a_title(line: str) -> bool:
    if _CONTENT.match(line) or JOB_ID.search(line) or any(sign in line for sign in "|<\0"):
        return False
    numbers = re.findall(r"(?<![\w.])[0-9]+", line)
    return len(numbers) < _NUMBERS_IN_A_ROW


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
            file = files.enter_context(path.open("rb"))
            data: io.BufferedReader | gzip.GzipFile = file
            if os.fstat(file.fileno()).st_size > SIZE_MAX:
                raise _too_long(path)
            if data.peek(2).startswith(GZIP_MARK):
                data = files.enter_context(gzip.GzipFile(fileobj=data))
            start = data.peek(200)
            declared = _DECLARED_ENCODING.match(start)
            encoding = declared[1].decode() if declared else encoding_of(start)
            text = files.enter_context(io.TextIOWrapper(data, encoding, errors="backslashreplace"))
            while chunk := text.read(_CHUNK):
                size += len(chunk)
                lines += chunk.count("\n")
                if size > SIZE_MAX or lines > LINES_MAX:
                    raise _too_long(path)
                if size > _GROWTH_FREE and file.seekable() and size > GROWTH_MAX * file.tell():
                    raise BadInput(
                        f"{path} unpacks to more than {GROWTH_MAX} times its size. Unpack it first."
                    )
                # Files that were joined end to end have a byte order mark at each joint.
                yield chunk.replace("\ufeff", "")
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{path} is cut short or damaged: {error}. Copy it again.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def _too_long(path: Path) -> BadInput:
    return BadInput(
        f"{path} is too long. Unpacked, a trace is at most {format_size(SIZE_MAX)} "
        f"and {LINES_MAX:,} lines, so split it."
    )
