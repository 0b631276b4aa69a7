"""Keeping a client waiting: for an answer, or for the lines of a stream."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from contextlib import suppress

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from sublet.model.errors import SubletError
from sublet.model.waiting import first_of
from sublet.server.api.context import Context

LINES = "application/x-ndjson"

_HEARTBEAT_S = 10.0


async def while_connected(request: Request, wait: Awaitable[object]) -> None:
    """Wait, but not for a client that has gone."""
    if await first_of(wait, _disconnected(request)) == 1:
        raise ClientDisconnect


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def stream(context: Context, values: AsyncIterator[object]) -> StreamingResponse:
    """Lines of JSON, with blank ones as heartbeats. At an error it breaks off, so its client asks again."""
    return StreamingResponse(_lines(context, values), media_type=LINES)


async def _lines(context: Context, values: AsyncIterator[object]) -> AsyncGenerator[bytes]:
    lines = asyncio.Queue[bytes | None](maxsize=1)

    async def produce() -> None:
        with suppress(SubletError):
            async for value in values:
                await lines.put(json.dumps(value).encode() + b"\n")
        await lines.put(None)

    producing = asyncio.create_task(produce())
    try:
        while (line := await _next(lines)) is not None and context.is_still_welcome:
            yield line
            if producing.done():
                producing.result()
    finally:
        producing.cancel()


async def _next(lines: asyncio.Queue[bytes | None]) -> bytes | None:
    try:
        async with asyncio.timeout(_HEARTBEAT_S):
            return await lines.get()
    except TimeoutError:
        return b"\n"
