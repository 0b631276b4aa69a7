"""Routes for the steps of a lease: adding one, and its input, output and signals."""

import asyncio
import base64
import json
import signal
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request, Response
from fastapi.responses import StreamingResponse

from sublet.model.errors import SubletError, Unavailable, WrongState
from sublet.model.lease import Lease
from sublet.model.stack import Input, Role
from sublet.protocol.link import Link
from sublet.protocol.requests import CommandRequest, SignalRequest, StopRequest
from sublet.protocol.views import ExecView, OutputEvent
from sublet.server.api.context import Context, IdempotencyKey, Json, Server
from sublet.server.api.leases import until_started
from sublet.server.api.stacks import LINES
from sublet.server.api.waiting import first_of, while_connected
from sublet.server.control.events import Change, CloseInput, SignalStep, StopStep
from sublet.server.control.stack_calls import known_step
from sublet.server.control.views import Views

router = APIRouter(prefix="/leases/{lease}/steps", tags=["steps"])

Offset = Annotated[int, Query(ge=0, lt=2**62)]


@router.post("", response_model=ExecView, status_code=201)
async def add_step(
    server: Server, lease: int, asked: CommandRequest, idempotency_key: IdempotencyKey = None
) -> Json:
    """Run a command inside a running lease, on its first part."""
    await until_started(server, lease)
    done = await server.writer.call(Change(lease, asked, server.key(idempotency_key, "exec", lease, asked)))
    return Json({"step": done.step, "lease": await server.writer.show(lease, Views.lease)}, status_code=201)


@router.post("/{step}/signal", status_code=204)
async def signal_step(server: Server, lease: int, step: str, asked: SignalRequest) -> None:
    """Say that an attempt at a step is ready, or has failed. A signal for any other attempt is refused."""
    await server.writer.call(Change(lease, SignalStep(step, asked)))


@router.post("/{step}/stop", status_code=204)
async def stop_step(server: Server, lease: int, step: str, asked: StopRequest) -> None:
    """Send a Unix signal to the step's processes."""
    await server.writer.call(Change(lease, StopStep(step, int(signal.Signals[f"SIG{asked.signal}"]))))


@router.put("/{step}/input", status_code=204)
async def write_input(
    server: Server,
    request: Request,
    lease: int,
    step: str,
    offset: Offset,
    data: Annotated[bytes, Body(media_type="application/octet-stream")],
) -> None:
    """Add to the step's standard input. This waits while the step is far behind, and is safe to repeat."""

    def is_shut(each: Lease) -> bool:
        found = each.stack.named(step)
        return found is None or found.input is not Input.OPEN or _is_over(each, step)

    async def write() -> None:
        current = await server.writer.lease(lease)
        known_step(current, step)
        shut = server.writer.until(lease, is_shut)
        if is_shut(current):
            shut.close()
        elif await first_of(_link(server).write_input(lease, step, offset, data), shut) == 0:
            return
        raise WrongState(f"Step {step} of {current.request} takes no more input.")

    try:
        await while_connected(request, write())
    except OSError as error:
        raise Unavailable(f"The host cannot keep this input: {error.strerror}.") from None


@router.delete("/{step}/input", status_code=204)
async def close_input(server: Server, lease: int, step: str) -> None:
    """The step has all of its input."""
    await server.writer.call(Change(lease, CloseInput(step)))


@router.get("/{step}/output", response_class=Response, responses={200: {"model": OutputEvent}})
async def read_output(
    server: Server,
    lease: int,
    step: str,
    offset: Offset = 0,
    follow: Annotated[bool, Query(description="Go on until the step is over.")] = False,
    attach: Annotated[bool, Query(description="Close the step's input if this client is lost.")] = False,
) -> StreamingResponse:
    """The step's output, as lines of JSON. After a break, ask again from the last `offset`."""
    known_step(await server.writer.lease(lease), step)

    async def lines() -> AsyncIterator[bytes]:
        is_lost = attach
        try:
            async for event in _events(server, lease, step, offset, follow=follow):
                is_lost = is_lost and "end" not in event
                yield json.dumps(event).encode() + b"\n"
        finally:
            if is_lost:
                _in_the_background.add(task := asyncio.create_task(_close_quietly(server, lease, step)))
                task.add_done_callback(_in_the_background.discard)

    return StreamingResponse(lines(), media_type=LINES)


_in_the_background: set[asyncio.Task[None]] = set()


async def _close_quietly(server: Context, lease: int, step: str) -> None:
    with suppress(SubletError):
        await close_input(server, lease, step)


async def _events(
    server: Context, lease_id: int, step: str, offset: int, *, follow: bool
) -> AsyncIterator[OutputEvent]:
    writer, link = server.writer, _link(server)
    async with writer.watching(lease_id) as changed:
        changed.set()
        while not writer.is_stopping:
            if changed.is_set():
                changed.clear()
                lease, view = await writer.show(lease_id, lambda views, each: (each, views.lease(each)))
                if not _is_over(lease, step):
                    yield {"lease": view}
            # Output is complete before its step is reported over, so it is read after the state.
            while outputs := await link.read_output(lease_id, step, offset, wait=False):
                for output in outputs:
                    offset = output.next_offset
                    yield {
                        "stream": output.stream,
                        "data": base64.b64encode(output.data).decode(),
                        "offset": str(offset),
                    }
                await asyncio.sleep(0)
            if not follow or _is_over(lease, step):
                yield {"lease": view}
                yield {"end": "over"}
                return
            await first_of(changed.wait(), link.read_output(lease_id, step, offset, wait=True))
    yield {"end": "stopping"}


def _is_over(lease: Lease, name: str) -> bool:
    """While a lease is ending, how it ends is part of the answer."""
    step = lease.stack.named(name)
    if lease.state.is_final or step is None:
        return True
    return step.spec.role is Role.GUEST and bool(step.exit or step.error) and lease.ending is None


def _link(server: Context) -> Link:
    """A personal server has one host."""
    (link,) = server.writer.links.values()
    return link
