"""Text files as people save them, and people's text as it is safe to print."""

import codecs
from pathlib import Path

from sublet.model.errors import BadInput
from sublet.model.units import format_size

GZIP_MARK = b"\x1f\x8b"

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_ZEROS: dict[tuple[bool, ...], str] = {
    (False, True, True, True): "utf-32-le",
    (True, True, True, False): "utf-32-be",
    (False, True, False, True): "utf-16-le",
    (True, False, True, False): "utf-16-be",
}
"""Which of its first four bytes are zero, in a file that has no mark and begins with Latin letters."""


def encoding_of(head: bytes) -> str:
    """The encoding of a file that begins with these bytes: what its mark or zeros say, or else UTF-8."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    return _ZEROS.get(tuple(byte == 0 for byte in head[:4]), "utf-8-sig")


def read_text(path: Path, most_bytes: int) -> str:
    """A small file, in whichever encoding and with whichever line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > most_bytes:
        raise BadInput(f"{path} is larger than {format_size(most_bytes)}, the most that it may be.")
    if data.startswith(GZIP_MARK):
        raise BadInput(f"{path} is compressed with gzip. Unpack it first.")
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
