"""A rig whose commands run until they are ended, and whose controller and agent can be restarted."""

from sublet.host.logic import events, lifecycle
from sublet.host.logic.state import HostState
from sublet.host.logic.workload import Workload
from sublet.model.documents import Codec
from sublet.model.lease import Lease
from sublet.model.records import Snapshot
from sublet.model.stack import Action, Exit, Result
from sublet.model.units import GIB, HOUR
from sublet.protocol.requests import CancelRequest, CommandRequest, ExtendRequest, LeaseRequest
from sublet.server.control.controller import Controller
from sublet.server.control.events import Change, Silence, Submit
from sublet.server.control.views import Views
from tests.server.rig import Rig

LEASE, WORKLOAD = Codec(Lease), Codec(Workload)


class LendingRig(Rig):
    """Queued work ignores TERM, and so takes all its grace period to go."""

    def __init__(self, machine, **settings):
        self.events, self.journal, self.commands, self.cued = [], {}, {}, []
        self.commits = 0
        super().__init__(machine, **settings)

    def step(self, *calls, heard=()):
        outcome = self.controller.step(self.now, heard, calls)
        self.leases |= {lease.id: lease for lease in outcome.changes.leases}
        self.events += outcome.changes.events
        self.commits += bool(outcome.changes.leases)
        self.tell(outcome.orders.get(self.machine.host.name, events.Tick()))
        return outcome.answers

    def tell(self, *waiting):
        waiting = list(waiting)
        while waiting:
            for act in self.agent.handle(waiting.pop(0), self.now):
                self.instructions.append(act)
                waiting += self._carry_out(act)
        if report := self.agent.report(self.now):
            self.step(heard=[report])
        else:
            self.on_change()

    def _carry_out(self, act):
        lease = self.leases[act.attempt.lease]
        match act:
            case events.Record():
                self.journal[act.attempt] = act.workload
            case events.Forget():
                del self.journal[act.attempt]
            case events.Prepare():
                yield events.Ready(act.attempt, act.operation.id)
            case events.Cue() if act.task.action is Action.WATCH:
                self.commands[act.attempt] = {*self.commands.get(act.attempt, ()), act.task}
            case events.Cue():
                self.cued += [(lease.id, self.now)] if act.task.action is Action.UP else []
                yield events.Finished(act.attempt, Result(act.task))
            case events.Steer() if act.steering.is_called_off:
                yield events.Finished(act.attempt, Result(act.task, was_called_off=True, had_begun=False))
            case events.Terminate() if lease.term.is_fixed:
                yield from (*self._exits(act.attempt), events.Drained(act.attempt))
            case events.Kill():
                yield from (*self._exits(act.attempt), events.Cleared(act.attempt))

    def _exits(self, attempt):
        for task in self.commands.pop(attempt, ()):
            yield events.Finished(attempt, Result(task, exit=Exit(self.now, 0)))

    # What people do

    def submit(self, cpus, duration_ms, *, owner="lab1", gpus=0, memory=GIB // 4, dedicated=False, **more):
        shape = {"cpus": cpus, "gpus": gpus, "memory_bytes": memory, "dedicated": dedicated}
        shape |= {"gpu_model": more.pop("gpu_model")} if "gpu_model" in more else {}
        request = LeaseRequest(**{"shape": shape, "duration_ms": duration_ms, "grace_ms": 0} | more)
        return self.call(Submit(request, owner))

    def book(self, cpus, duration_ms=HOUR, *, after_ms=0, **more):
        return self.submit(cpus, duration_ms, kind="at", at=f"+{after_ms}ms", **{"memory": 2 * GIB} | more)

    def queue(self, cpus, duration_ms=HOUR, on_preempt="freeze", **more):
        return self.submit(cpus, duration_ms, on_preempt=on_preempt, **{"owner": "lab2"} | more)

    def enter(self, lease):
        self.call(Change(lease, CommandRequest(argv=["work"])))

    def leave(self, lease):
        """Every command in it exits."""
        attempts = [each for each in self.commands if each.lease == lease]
        self.tell(*(event for attempt in attempts for event in self._exits(attempt)))

    def cancel(self, lease):
        self.call(Change(lease, CancelRequest()))

    def extend(self, lease, by_ms):
        self.call(Change(lease, ExtendRequest(by_ms=by_ms)))

    # What goes wrong

    def restart_controller(self):
        pool = self.controller.pool
        live = tuple(LEASE.load(LEASE.dump(each)) for each in self.leases.values() if not each.state.is_final)
        snapshot = Snapshot(live, tuple(pool.records.values()), pool.last_id, tuple(pool.series.values()))
        self.controller = Controller(pool.rules, snapshot, self.now)
        self.step(heard=[self.agent.hello(self.now)])

    def restart_agent(self):
        pages = (WORKLOAD.load(WORKLOAD.dump(each)) for each in self.journal.values())
        adopted = [lifecycle.adopted(each, has_programs=each.attempt in self.commands) for each in pages]
        self.agent = HostState(self.machine, "boot", adopted)
        self.step(heard=[Silence(self.machine.host.name, self.now), self.agent.hello(self.now)])

    # Looking

    def state(self, *leases):
        states = [self.leases[each].state for each in leases]
        return states if len(leases) > 1 else states[0]

    def why(self, lease):
        return Views(self.controller.pool).why(self.leases[lease])["reason"]

    def told(self, topic):
        return [each.text for each in self.events if each.topic == topic]
