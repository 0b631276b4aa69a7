"""Routes about the pool as a whole, and about the server itself."""

import asyncio
import os
from typing import Annotated

from fastapi import APIRouter, Query

from sublet import __version__
from sublet.model.times import parse_exact_time, stamp
from sublet.protocol.errors import slot
from sublet.protocol.requests import Time, WhenRequest
from sublet.protocol.views import ConfigView, HostView, ServerView, Slot
from sublet.server.api.context import Json, Server
from sublet.server.control import rules, submitting
from sublet.server.control.events import Whence
from sublet.server.control.host_views import host_views
from sublet.server.settings import read_settings

router = APIRouter(tags=["pool"])


@router.post("/when", response_model=list[Slot])
async def when(server: Server, asked: WhenRequest) -> Json:
    """The earliest slots at which a booking would be accepted."""
    async with server.writer.reading() as controller:
        slots = await asyncio.to_thread(submitting.when, controller.pool, asked, server.owner, Whence())
    return Json([slot(*each) for each in slots])


@router.get("/hosts", response_model=list[HostView])
async def hosts(server: Server, at: Annotated[Time | None, Query()] = None) -> Json:
    """As they are, or as they are planned for a later time."""
    async with server.writer.reading() as controller:
        pool = controller.pool
        at_ms = None if at is None else rules.start_of(parse_exact_time(at), pool.now)
        return Json(host_views(pool, at_ms))


@router.get("/config", response_model=ConfigView)
def config(server: Server) -> Json:
    """The settings in force. A file that has been edited since, and is now invalid, is an error."""
    in_force = server.settings.in_force()
    is_current = read_settings(server.home.settings).in_force() == in_force
    return Json({"file": str(server.home.settings), "is_current": is_current, "settings": in_force})


@router.get("/server", response_model=ServerView)
async def status(server: Server) -> Json:
    home, started = str(server.home.folder), stamp(server.started_ms)
    return Json({"pid": os.getpid(), "version": __version__, "home": home, "started": started})


@router.post("/server/stop", response_model=ServerView)
async def stop(server: Server) -> Json:
    """Workloads go on running, and the next server adopts them."""
    server.stop()
    return await status(server)
