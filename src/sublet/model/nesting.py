"""Going through tables and lists that someone else made, however deep they are."""

from collections.abc import Iterator


def levels(document: object) -> Iterator[list[object]]:
    """The values that it holds, then those that they hold, and so on."""
    level = [document]
    while level := [inner for value in level for inner in _held_by(value)]:
        yield level


def is_deeper_than(depth: int, document: object) -> bool:
    return any(number > depth for number, _ in enumerate(levels(document), 1))


def _held_by(value: object) -> list[object] | tuple[object, ...]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list | tuple) else ()
