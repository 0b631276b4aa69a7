"""Waiting for the first of several things."""

import asyncio
from collections.abc import Awaitable

from fastapi import Request
from starlette.requests import ClientDisconnect


async def first_of(*waits: Awaitable[object]) -> int:
    """The index of the first to finish. The others are cancelled."""
    tasks = [asyncio.ensure_future(each) for each in waits]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    first = min(done, key=tasks.index)
    first.result()
    return tasks.index(first)


async def while_connected(request: Request, wait: Awaitable[object]) -> None:
    """Wait, but not for a client that has gone."""
    if await first_of(wait, _disconnected(request)) == 1:
        raise ClientDisconnect


async def _disconnected(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
