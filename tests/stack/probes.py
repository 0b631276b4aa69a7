"""A step type that does what a test tells it to, and a stack of them."""

import asyncio
from collections import Counter, defaultdict

from sublet.library import Provisioner, Settings, StepFailed, StepType


class World:
    """`log` has what began, as in "up a". An action that is `held` waits until it is let go."""

    def __init__(self, folder):
        self.path = folder / "stack.db"
        self.log = []
        self.failing = Counter()
        self.held = defaultdict(asyncio.Event)
        self.holding = set()
        self.types = {"probe": _probe_type(self)}

    def open(self, **options):
        return Provisioner(self.path, self.types, **options)

    def fail(self, what, times=1000):
        self.failing[what] = times

    def hold(self, *what):
        self.holding.update(what)

    def let_go(self, what):
        self.held[what].set()

    async def reaches(self, what):
        await until(lambda: what in self.log)

    async def do(self, what):
        self.log.append(what)
        if what in self.holding:
            await self.held[what].wait()
        if self.failing[what] > 0:
            self.failing[what] -= 1
            raise StepFailed(f"{what} broke.")

    def taken(self):
        log, self.log = self.log, []
        return log


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


def probe(*needs, **keys):
    return {"type": "probe", "needs": list(needs), **keys}


def _probe_type(world):
    class ProbeSettings(Settings):
        version: str = ""
        colour: str = ""
        gives: str | None = None

    class Probe(StepType):
        Settings = ProbeSettings
        sees_all = True

        def __init__(self, settings):
            super().__init__(settings)
            self.yields = {"value": str} if settings.gives else {}

        def can_update(self, old):
            return old.version == self.settings.version

        async def _do(self, action, run):
            await world.do(f"{action} {run.name}{self.settings.version}")

        async def up(self, run):
            await self._do("up", run)
            return {"value": self.settings.gives} if self.settings.gives else None

        async def down(self, run):
            await self._do("down", run)

        async def update(self, run, old):
            await world.do(f"paint {run.name} {self.settings.colour}")

        async def pause(self, run):
            await self._do("pause", run)

        async def resume(self, run):
            await self._do("resume", run)

        async def recover(self, run):
            await self._do(f"recover {run.action}", run)

    return Probe
