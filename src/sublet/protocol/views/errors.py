"""An error, and the slots that it or `when` offers."""

from typing import NotRequired

from typing_extensions import TypedDict


class Slot(TypedDict):
    start: str
    end: str


class Error(TypedDict):
    code: str
    message: str
    alternatives: list[Slot]
    field: NotRequired[list[str | int]]


class ErrorView(TypedDict):
    error: Error
