"""The real controller and store with the real logic of several agents, on a wire that the test can cut."""

from collections import defaultdict

from sublet.host.logic import events
from sublet.host.logic.machine import Machine
from sublet.host.logic.state import HostState
from sublet.model.errors import SubletError
from sublet.model.host import Cell, Host
from sublet.model.stack import Action, Exit, Result
from sublet.model.times import parse_stamp
from sublet.model.units import GIB, HOUR
from sublet.protocol.administration import DrainRequest
from sublet.protocol.requests import LeaseRequest
from sublet.server.control.controller import Controller
from sublet.server.control.events import Administer, Drain, Silence, Submit, Whence
from sublet.server.control.host_views import host_views
from sublet.server.control.views import Views
from sublet.server.settings import Settings
from sublet.store.store import Store

NOON = parse_stamp("2027-01-05T12:00:00Z")


class Agent:
    """Its programs do nothing, and end when they are told to or when the test says so."""

    def __init__(self, fleet, name, folders=()):
        cell = Cell(4, memory_bytes=64 * GIB, layout=tuple((cpu,) for cpu in range(4)))
        self.fleet, self.name = fleet, name
        self.machine = Machine(Host(name, (cell,), shared_folders=folders))
        self.state, self.is_connected = HostState(self.machine, "boot"), False
        self.acts, self._operations, self.watched = [], {}, {}

    def tell(self, event):
        waiting = [event]
        while waiting:
            for act in self.state.handle(waiting.pop(0), self.fleet.now):
                self.acts.append(act)
                waiting += self._answers(act)
        if (report := self.state.report(self.fleet.now)) and self.is_connected:
            self.fleet.heard.append(report)

    def exit(self, lease, code):
        self.tell(self._ended(next(each for each in self.watched if each.lease == lease), code))
        self.fleet.step()

    def _ended(self, attempt, code, *, was_called_off=False):
        error = f"It exited with code {code}." if code else None
        return events.Finished(
            attempt,
            Result(
                self.watched.pop(attempt),
                error=error,
                was_called_off=was_called_off,
                exit=Exit(self.fleet.now, code),
            ),
        )

    def _answers(self, act):
        match act:
            case events.Prepare():
                if act.operation.steering.is_called_off:
                    return [events.Finished(act.attempt, Result(act.operation.id, was_called_off=True))]
                return [events.Ready(act.attempt, act.operation.id)]
            case events.Cue() if act.task.action is Action.WATCH:
                self.watched[act.attempt] = act.task
            case events.Cue():
                self.fleet.performed[act.attempt.lease].append(
                    (act.task.step, act.task.action.value, self.name)
                )
                return [events.Finished(act.attempt, Result(act.task))]
            case events.Steer() if act.steering.kill_with and act.attempt in self.watched:
                return [self._ended(act.attempt, 143, was_called_off=True)]
            case events.Steer() if act.steering.is_called_off and act.task.action is Action.UP:
                return [events.Finished(act.attempt, Result(act.task, was_called_off=True))]
            case events.Terminate() | events.Kill():
                ended = [self._ended(act.attempt, 143)] if act.attempt in self.watched else []
                if isinstance(act, events.Kill):
                    return [*ended, events.Cleared(act.attempt)]
                return ended + ([] if act.spared else [events.Drained(act.attempt)])
        return []

    @property
    def holding(self):
        return [each for each in self.state._workloads.values() if each.has_cores]


class Fleet:
    def __init__(self, folder, hosts=3, folders=(), **settings):
        self.store, self.now = Store(folder / "store.db"), NOON
        self.rules = Settings.model_validate({"server": {"shared": True}} | settings).rules
        self.heard, self.performed = [], defaultdict(list)
        self.agents = {f"h{n}": Agent(self, f"h{n}", folders) for n in range(1, hosts + 1)}
        self.controller = Controller(self.rules, self.store.snapshot(), self.now)
        self.connect(*self.agents)

    def __getitem__(self, name):
        return self.agents[name]

    def connect(self, *names):
        for name in names:
            self[name].is_connected = True
            self.heard.append(self[name].state.hello(self.now))
        self.step()

    def cut(self, name, *, is_noticed=True):
        self[name].is_connected = False
        if is_noticed:
            self.heard.append(Silence(name, self.now))
            self.step()

    def lose(self, name):
        self.cut(name)
        self.go(self.rules.lost_after_ms)

    def fail_over(self):
        self.controller, self.heard = Controller(self.rules, self.store.snapshot(), self.now), []
        self.connect(*(name for name, agent in self.agents.items() if agent.is_connected))

    def step(self, *calls):
        heard, self.heard = self.heard, []
        past = filter(None, map(self.store.lease, self.controller.named_in(calls)))
        outcome = self.controller.step(self.now, heard, calls, (), past)
        if outcome.changes:
            self.store.commit(outcome.changes)
        for name, desired in outcome.orders.items():
            if self[name].is_connected:
                self[name].tell(desired)
        if self.heard:
            self.step()
        return outcome.answers

    def call(self, call):
        (answer,) = self.step(call)
        if isinstance(answer, SubletError):
            raise answer
        return answer

    def go(self, by_ms):
        end = self.now + by_ms
        while self.now < end:
            wakes = [agent.state.next_wake_ms(self.now) for agent in self.agents.values()]
            wake = min(filter(None, (self.controller.next_wake_ms(), end, *wakes)))
            assert wake > self.now
            self.now = wake
            for agent in self.agents.values():
                agent.tell(events.Tick())
            self.step()

    def queue(self, cpus=4, *, shape=None, whence=None, owner="lab1", **more):
        work = {} if "stack" in more else {"command": {"argv": ["work"]}}
        request = LeaseRequest(
            **{"shape": {"cpus": cpus, **(shape or {})}, "duration_ms": HOUR, **work, **more}
        )
        return self.call(Submit(request, owner, whence=whence or Whence())).lease

    def book(self, in_ms, cpus=4, **more):
        return self.queue(cpus, kind="at", at=f"+{in_ms}ms", **more)

    def administer(self, edit):
        return self.call(Administer(edit, author="admin"))

    def drain(self, host, **request):
        done = self.administer(Drain(host, DrainRequest(**request)))
        return {each["lease"]: each["fate"] for each in done.effects}

    def view(self, lease):
        return Views(self.controller.pool).lease(self.store.lease(lease))

    def why(self, lease):
        return Views(self.controller.pool).why(self.store.lease(lease))["reason"]

    def state(self, lease):
        return self.view(lease)["state"]

    def hosts_of(self, lease):
        return [part["host"] for part in self.view(lease)["parts"]]

    def host(self, name):
        return next(each for each in host_views(self.controller.pool) if each["name"] == name)

    def topics(self, lease):
        return [event.topic.value for event in self.store.events(0, 1000, lease=lease)]

    def starts(self, lease):
        return [host for step, action, host in self.performed[lease] if (step, action) == ("main", "up")]
