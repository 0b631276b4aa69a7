"""What every route needs."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from pydantic.main import IncEx

from sublet.model.records import Key
from sublet.protocol.home import Home
from sublet.server.settings import Settings
from sublet.server.writer import Writer

_ENVIRONMENTS: dict[str, IncEx | bool] = {
    "environment": True,
    "command": {"environment"},
    "stack": {"environment"},
}


@dataclass(frozen=True, slots=True)
class Context:
    writer: Writer
    home: Home
    settings: Settings
    owner: str
    """Only the server's own account can open its socket."""
    started_ms: int
    stop: Callable[[], None]

    def key(self, text: str | None, *request: object) -> Key | None:
        """A shell's environment differs from one retry to the next, so it is no part of the fingerprint."""
        if text is None:
            return None
        parts = [
            each.model_dump(exclude=_ENVIRONMENTS) if isinstance(each, BaseModel) else each
            for each in request
        ]
        return Key(self.owner, text, hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest())


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Server = Annotated[Context, Depends(_context)]
IdempotencyKey = Annotated[
    str | None,
    Header(
        min_length=1,
        max_length=200,
        description="Repeating a request with its key, within a week, has no second effect.",
    ),
]


class Json(JSONResponse):
    """Escapes all but ASCII, so that arguments and paths that are not UTF-8 get through."""

    def render(self, content: object) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()
