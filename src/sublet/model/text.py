"""Text files as people save them, and people's text as it is safe to print."""

import codecs
from pathlib import Path

from sublet.model.errors import BadInput
from sublet.model.units import format_size

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def encoding_of(head: bytes) -> str:
    """The encoding of a file that begins with these bytes: what its mark says, or else UTF-8."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head[1:4:2] == b"\0\0" and head[0]:
        return "utf-16-le"
    if head[0:3:2] == b"\0\0" and head[1:2].strip(b"\0"):
        return "utf-16-be"
    return "utf-8-sig"


def read_text(path: Path, most_bytes: int) -> str:
    """A small file, in whichever encoding and with whichever line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise BadInput(f"{path} is larger than {format_size(most_bytes)}, the most that it may be.")
    try:
        return data.decode(encoding_of(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None


def printable(text: str) -> str:
    """The text with escapes in place of whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
