"""What a host really holds for one attempt. Only instructions change it, and it outlives any agent."""

from sublet.model.stack import Exit
from tests.faults.agenda import Timer

TERMINATED, KILLED = 143, 137


class Program:
    """It ends with its `code` after `work_ms`, if that is not None, and `heeds_ms` after a TERM, likewise."""

    def __init__(self, sandbox, operation, work_ms, code, heeds_ms):
        self.step, self.is_leased = operation.id.step, operation.needs_cores or operation.spec.type == "vm"
        self.operation, self.exit, self.was_told_to_stop = operation, None, False
        self._sandbox, self._agenda = sandbox, sandbox.agenda
        self._left_ms, self._code, self._heeds_ms, self._since_ms = work_ms, code, heeds_ms, None
        self._timer = Timer(sandbox.agenda, lambda: self._end(self._code))

    def follow_its_sandbox(self):
        """Its time passes only while it is not frozen."""
        now = self._agenda.now
        if self._since_ms is not None and self._left_ms is not None:
            self._left_ms -= now - self._since_ms
        is_running = not (self.exit or (self.is_leased and self._sandbox.is_frozen))
        self._since_ms = now if is_running else None
        self._timer.set(self._left_ms if is_running else None)

    def terminate(self):
        self.follow_its_sandbox()
        if not (self.exit or self.was_told_to_stop):
            self.was_told_to_stop = True
            if self._heeds_ms is not None and (self._left_ms is None or self._heeds_ms < self._left_ms):
                self._left_ms, self._code = self._heeds_ms, TERMINATED
                self.follow_its_sandbox()

    def kill(self, code=KILLED):
        if not self.exit:
            self.was_told_to_stop = True
            self._end(code)

    def _end(self, code):
        self.exit = Exit(self._sandbox.clock.now, code)
        self._timer.set(None)
        self._sandbox.on_exit(self._sandbox, self)


class Sandbox:
    def __init__(self, workload, agenda, clock, on_exit):
        self.attempt, self.within, self.shares = workload.attempt, workload.within, workload.shares
        self.agenda, self.clock, self.on_exit = agenda, clock, on_exit
        self.programs, self.grants = {}, ()
        self.is_frozen = self.is_killed = self.was_rebooted = False
        self.started_ms, self._worked_ms, self._since_ms = None, 0, None

    @property
    def has_cores(self):
        return bool(self.grants) and not self.is_frozen

    @property
    def worked_ms(self):
        return self._worked_ms + (0 if self._since_ms is None else self.agenda.now - self._since_ms)

    @property
    def leased(self):
        """The programs that are alive on its cores."""
        return [each for each in self.programs.values() if each.is_leased and not each.exit]

    def launch(self, key, operation, *behaviour):
        program = self.programs[key] = Program(self, operation, *behaviour)
        program.follow_its_sandbox()
        return program

    def pin(self, grants):
        self.grants = grants
        self._keep_time()

    def set_frozen(self, is_frozen):
        self.is_frozen = is_frozen
        self._keep_time()
        for program in self.leased:
            program.follow_its_sandbox()

    def kill(self):
        self.is_killed = True
        for program in self.leased:
            program.kill()

    def lose_power(self):
        self.was_rebooted = self.is_killed = True
        for program in self.programs.values():
            program.kill(code=None)
        self.pin(())

    def _keep_time(self):
        self._worked_ms, self._since_ms = self.worked_ms, self.agenda.now if self.has_cores else None
        if self.started_ms is None:
            self.started_ms = self._since_ms
