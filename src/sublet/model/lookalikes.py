"""What word processors, web pages and other countries' keyboards put in place of plain characters."""

import re

SPACES = "\u00a0\u2007\u2009\u202f\u3000"
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2212"
QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
INVISIBLE = "\u00ad\u200b\u200e\u200f\u2060\ufeff"

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_PLAIN = str.maketrans(SPACES + DASHES, " " * len(SPACES) + "-" * len(DASHES), INVISIBLE) | _FULL_WIDTH
_ADVICE = (
    (f"[{QUOTES}]", "{} is a curly quote, so type a straight one."),
    (f"[{SPACES}]", "{} is a no-break or wide space, so type an ordinary one."),
    (f"[{INVISIBLE}]", "{} is an invisible character, so delete it."),
    (f"[{DASHES}]", "{} is a long dash, so type - or --."),
    ("^```", "{} belongs to the page that this was copied from, so delete that line."),
)
# With three digits after it, a comma may as well mark thousands.
_DECIMAL_COMMA = r"(?<=[0-9]),(?=[0-9])(?![0-9]{3}(?![0-9]))"


def plain(text: str) -> str:
    """For numbers and keywords, and never for text that is someone's own."""
    return (text if text.isascii() else text.translate(_PLAIN)).strip()


def trimmed(text: str) -> str:
    """Read from a file, a value may come with that file's byte order mark and line end."""
    return text.strip().strip(INVISIBLE).strip()


def with_points(text: str) -> str:
    """`1,5` as `1.5`. `1,500` stays as it is."""
    return re.sub(_DECIMAL_COMMA, ".", text) if "," in text else text


def advice(text: str) -> str:
    """A sentence, after a space, about a lookalike in some text that could not be read. Or nothing."""
    for pattern, sentence in _ADVICE:
        if found := re.search(pattern, text, re.MULTILINE):
            return " " + sentence.format(repr(found[0]))
    return ""


def number_advice(text: str) -> str:
    if re.search(r"[0-9][, '][0-9]", plain(text)):
        return " Write numbers with nothing between the thousands, and a point before a fraction."
    return advice(text.strip())
