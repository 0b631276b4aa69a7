"""The route for what has been booked and used."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query

from sublet.model.errors import NotFound
from sublet.model.load import Period
from sublet.model.times import stamp
from sublet.model.units import DAY, MINUTE
from sublet.protocol.usage import usage_totals
from sublet.protocol.views.pool import UsageView
from sublet.server.api.context import AsAnyone, Json
from sublet.server.control.views.usage import load_view

ENDED_MAX = 20_000
_COLUMNS_BACK = 180
_COLUMNS_AHEAD = 60

router = APIRouter(tags=["pool"])


@router.get("/usage", response_model=UsageView)
async def usage(
    context: AsAnyone,
    back_ms: Annotated[int, Query(ge=MINUTE, le=366 * DAY)] = DAY,
    host: Annotated[str | None, Query(max_length=128)] = None,
) -> Json:
    """What was held over so long a time, and what is planned for a third as long."""
    async with context.writer.reading() as controller:
        pool, views = controller.pool, context.writer.views(controller)
        hosts = [each for each in pool.hosts if host in (None, each.name)]
        if host is not None and not hosts:
            raise NotFound(f"There is no host {host}.")
        now, live = pool.now, dict(pool.leases)
        begun = [] if host else [views.lease(each) for each in live.values() if each.attempt]
    columns = _COLUMNS_BACK + _COLUMNS_AHEAD
    period = Period(now - back_ms, back_ms * columns // _COLUMNS_BACK, columns)

    def count() -> UsageView:
        ended = context.writer.store.ended_leases(period.start_ms, now, ENDED_MAX + 1)
        past = [each for each in ended[:ENDED_MAX] if each.id not in live]
        leases = [*live.values(), *past]
        shown = [] if host else [*begun, *map(views.lease, past)]
        return {
            "start": stamp(period.start_ms),
            "now": stamp(now),
            "end": stamp(period.start_ms + period.length_ms),
            "cpus": load_view(leases, period, host, lambda part: part.cpus, sum(each.cpus for each in hosts)),
            "gpus": load_view(leases, period, host, lambda part: part.gpus, sum(each.gpus for each in hosts)),
            "users": usage_totals(shown, ["user"]),
            "projects": usage_totals(shown, ["project"]),
            "is_cut": len(ended) > ENDED_MAX,
        }

    return Json(await asyncio.to_thread(count))
