"""TOML within limits, with errors that give a line and a cause."""

import re
import tomllib
from pathlib import Path
from typing import Any

from sublet.model.errors import BadInput
from sublet.model.lookalikes import advice
from sublet.model.nesting import is_deeper_than, levels

FILE_MAX_BYTES = 1 << 20
DEPTH_MAX = 16

_KEY = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
# tomllib's time and memory grow with the square of a key's dots, so those are counted before it starts.
_DEEP_KEY = re.compile(rf"(?:^|[\[{{,])(?:[ \t]*+(?:{_KEY})[ \t]*+\.){{{DEPTH_MAX}}}", re.MULTILINE)
_PLACE = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_HINTS = (
    (
        r"=\s*+[0-9]++,[0-9]",
        " Write numbers with nothing between the thousands, and a point before a fraction.",
    ),
    (r"=\s*+(?i:true|false)\b", " Write true and false in small letters."),
    (r"""=\s*+[^\s"'\[{]""", ' Put text, durations and sizes in quotes, as in time = "1h".'),
    (r"^[^=\[]*$", " A line is key = value or a [table], and a title or a remark begins with #."),
)


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    too_deep = BadInput(f"{path} is nested too deeply. Settings are at most {DEPTH_MAX} levels deep.")
    too_long = BadInput(f"{path} has a number that is too long. A whole number is at most 64 bits.")
    if _DEEP_KEY.search(text):
        raise too_deep
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise _invalid(text, path, str(error)) from None
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise too_long from None
    if is_deeper_than(DEPTH_MAX, document):
        raise too_deep
    if any(isinstance(each, int) and each.bit_length() > 63 for level in levels(document) for each in level):
        raise too_long
    return document


def _invalid(text: str, path: Path, complaint: str) -> BadInput:
    lines, place = text.split("\n"), _PLACE.search(complaint)
    number = int(place[1]) if place and place[1] else text.rstrip("\n").count("\n") + 1
    line, cause = lines[number - 1], _PLACE.sub("", complaint)[:200]
    hint = advice(line)
    if not hint and cause.startswith(("Invalid value", "Invalid statement", "Expected")):
        hint = next((hint for sign, hint in _HINTS if re.search(sign, line)), "")
    return BadInput(f"{path}, line {number}: this is not valid TOML: {cause}.{hint}")
