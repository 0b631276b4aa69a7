"""The real controller and the agent's real logic together, on a machine that need not exist."""

from sublet.host.logic import events
from sublet.host.logic.state import HostState
from sublet.model.cpuset import parse_cpus
from sublet.model.errors import SubletError
from sublet.model.records import Snapshot
from sublet.model.units import HOUR
from sublet.protocol.requests import LeaseRequest
from sublet.server.control.controller import Controller
from sublet.server.control.events import Submit
from sublet.server.control.host_views import host_views
from sublet.server.control.views import Views
from sublet.server.settings import Settings


class Rig:
    """Its leases have no steps, and its host carries everything out at once."""

    def __init__(self, machine, **settings):
        self.machine, self.now = machine, 0
        self.agent = HostState(machine, "boot")
        self.controller = Controller(Settings.model_validate(settings).rules, Snapshot(), 0)
        self.leases, self.instructions = {}, []
        self.on_change = lambda: None
        self.step(heard=[self.agent.hello(0)])

    def step(self, *calls, heard=()):
        outcome = self.controller.step(self.now, heard, calls)
        self.leases |= {lease.id: lease for lease in outcome.changes.leases}
        self.tell(outcome.orders.get(self.machine.host.name, events.Tick()))
        return outcome.answers

    def tell(self, event):
        waiting = [event]
        while waiting:
            for act in self.agent.handle(waiting.pop(0), self.now):
                self.instructions.append(act)
                if isinstance(act, events.Kill):
                    waiting.append(events.Cleared(act.attempt))
                elif isinstance(act, events.Terminate):
                    waiting.append(events.Drained(act.attempt))
                elif isinstance(act, events.Power):
                    waiting.append(events.Powered(act.asleep))
        if report := self.agent.report(self.now):
            self.step(heard=[report])
        else:
            self.on_change()

    def call(self, call):
        (answer,) = self.step(call)
        if isinstance(answer, SubletError):
            raise answer
        return answer.lease

    def take(self, cpus=1, *, at=None, duration_ms=HOUR, queued=False, within=None, **shape):
        term = (
            {"within": within}
            if queued or within
            else {"kind": "at", "at": f"+{(at or self.now) - self.now}ms"}
        )
        request = LeaseRequest(shape={"cpus": cpus, **shape}, duration_ms=duration_ms, grace_ms=0, **term)
        return self.call(Submit(request, "lab1"))

    def go_to(self, instant):
        while self.now < instant:
            wakes = (self.controller.next_wake_ms(), self.agent.next_wake_ms(self.now), instant)
            self.now = min(filter(None, wakes))
            self.tell(events.Tick())
            self.step()

    def view(self, lease):
        return Views(self.controller.pool).lease(self.leases[lease])

    def part(self, lease):
        return self.view(lease)["parts"][0]

    def cpus(self, lease):
        return set(parse_cpus(self.part(lease)["cpus"]))

    def host(self, at=None):
        return host_views(self.controller.pool, at)[0]

    def last(self, kind):
        return next(each for each in reversed(self.instructions) if isinstance(each, kind))
