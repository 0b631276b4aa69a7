"""Asking hosts whether they have an account and a folder, and remembering what they said."""

import asyncio
import time
from collections.abc import Collection, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from sublet.model.errors import SubletError
from sublet.protocol.link import Link
from sublet.server.control.unplaced import Need

_PATIENCE_S = 1.5
_CONSENT_KEPT_S = 60.0
# Whoever is refused is likely to mend the cause and try again.
_OBJECTION_KEPT_S = 1.0
_KEPT_MAX = 4096
_OBJECTION_MAX = 400


class _Inquiry(NamedTuple):
    asked_s: float
    answer: asyncio.Task[str | None]

    @property
    def objection(self) -> str | None:
        return self.answer.result() if self.answer.done() else None

    def is_fresh(self, now_s: float) -> bool:
        return now_s - self.asked_s < (_OBJECTION_KEPT_S if self.objection else _CONSENT_KEPT_S)


class Inquiries:
    """A host that does not answer in time is taken to agree. It checks again when it starts a lease."""

    def __init__(self) -> None:
        self._made: WeakKeyDictionary[Link, dict[Need, _Inquiry]] = WeakKeyDictionary()

    async def of_all(self, links: Mapping[str, Link], need: Need) -> dict[str, str]:
        made = {host: self._inquiry(link, need) for host, link in links.items()}
        await _answered(made.values())
        return {host: objection for host, each in made.items() if (objection := each.objection)}

    async def of_one(self, link: Link, needs: Collection[Need]) -> dict[Need, str | None]:
        """Only those that it has answered."""
        made = {need: self._inquiry(link, need) for need in needs}
        await _answered(made.values())
        return {need: each.objection for need, each in made.items() if each.answer.done()}

    def _inquiry(self, link: Link, need: Need) -> _Inquiry:
        now_s, made = time.monotonic(), self._made.setdefault(link, {})
        if need not in made or not made[need].is_fresh(now_s):
            if len(made) >= _KEPT_MAX:
                made.clear()
            made[need] = _Inquiry(now_s, asyncio.create_task(_ask(link, need)))
        return made[need]


async def _ask(link: Link, need: Need) -> str | None:
    try:
        objection = await link.objection(*need)
    except SubletError:
        return None
    return objection and objection[:_OBJECTION_MAX]


async def _answered(inquiries: Collection[_Inquiry]) -> None:
    if waiting := [each for each in inquiries if not each.answer.done()]:
        left_s = max(each.asked_s for each in waiting) + _PATIENCE_S - time.monotonic()
        await asyncio.wait([each.answer for each in waiting], timeout=max(left_s, 0))
