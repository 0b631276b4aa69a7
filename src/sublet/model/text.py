"""Text files as people save them, and people's text as it is safe to print."""

import codecs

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


def printable(text: str) -> str:
    """The text with escapes in place of whatever a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
