"""Errors that a person can act on. Each names its cause and, where there is one, the way out."""

from collections.abc import Sequence


class SubletError(Exception):
    """Something failed. `code` is for programs, and `message` for people."""

    default_code = "failed"

    def __init__(
        self, message: str, *, code: str | None = None, alternatives: Sequence[tuple[int, int]] = ()
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.default_code
        self.alternatives = tuple(alternatives)


class BadInput(SubletError):
    """The request makes no sense, whatever the calendar holds."""

    default_code = "bad_input"


class NotFound(BadInput):
    default_code = "not_found"

    @classmethod
    def of_lease(cls, lease: int) -> "NotFound":
        return cls(f"There is no lease {lease}. `sublet ls -a` lists them all.")


class Refused(SubletError):
    """The request makes sense, but cannot be granted as things stand."""

    default_code = "no_room"


class WrongState(Refused):
    default_code = "wrong_state"


class Unavailable(SubletError):
    """The server, its store or a host cannot serve the request now. Nothing was changed."""

    default_code = "unavailable"


def quoted(text: str, limit: int = 40) -> str:
    """Someone's input, made short and safe enough to repeat in a message."""
    return repr(text if len(text) <= limit else text[:limit] + "…")
