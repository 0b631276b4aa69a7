"""Routes for a lease's stack as a whole: changing it, recovering it and following it."""

from collections.abc import AsyncIterator

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse

from sublet.model.errors import WrongState
from sublet.protocol.requests import ReviseRequest
from sublet.protocol.views.leases import LeaseView, OutputEvent, RevisionView
from sublet.server.api.context import AsKeeper, AsOwner, IdempotencyKey, Json, Server
from sublet.server.api.waiting import stream
from sublet.server.control.events import Recover
from sublet.server.control.stack_calls import planned_revision
from sublet.server.control.stack_views import move_views
from sublet.stack.core.revising import Move

router = APIRouter(prefix="/leases/{lease}", tags=["stacks"])


@router.put("/stack", response_model=RevisionView)
async def revise(
    server: AsOwner, lease: int, asked: ReviseRequest, idempotency_key: IdempotencyKey = None
) -> Json:
    """Give the lease other steps. The change goes on after this answers, and is rolled back if it fails."""
    moves: list[Move] = []
    try:
        if (current := await server.writer.lease(lease)).state.is_final:
            raise WrongState(f"It is too late: {current.request} is over ({current.state}).", code="over")
        async with server.writer.reading() as controller:
            _, moves = planned_revision(controller.pool, controller.pool.get(lease), asked)
    except WrongState:
        # A repeated request finds its own change under way. The call below tells that from a refusal.
        if asked.dry_run:
            raise
    if not asked.dry_run:
        await server.change(lease, asked, server.key(idempotency_key, "revise", lease, asked))
    return Json({"plan": move_views(moves), "lease": await server.show(lease)})


@router.post("/recover", response_model=LeaseView)
async def recover(server: AsKeeper, lease: int, idempotency_key: IdempotencyKey = None) -> Json:
    """Try a stuck lease's failed steps again, in whichever direction they were going."""
    await server.change(lease, Recover(), server.key(idempotency_key, "recover", lease))
    return Json(await server.show(lease))


@router.get("/watch", response_class=Response, responses={200: {"model": OutputEvent}})
async def watch(server: Server, lease: int) -> StreamingResponse:
    """The lease as it stands, and again after each change until it is over, as lines of JSON."""
    writer = server.writer
    await writer.lease(lease)

    async def events() -> AsyncIterator[OutputEvent]:
        with writer.watching(lease) as changed:
            while not writer.is_stopping:
                changed.clear()
                is_over, view = await writer.show(
                    lease, lambda views, each: (each.state.is_final, server.seen(views, each))
                )
                yield {"lease": view}
                if is_over:
                    yield {"end": "over"}
                    return
                await changed.wait()

    return stream(server, events())
