"""A machine's wall clock, which may be wrong, and its alarm."""

from sublet.model.units import SECOND
from tests.faults.agenda import Timer

LOOKS_AGAIN_MS = 5 * SECOND
"""As with the real alarm, a step is noticed only when a wait ends, and no wait is longer than this."""


class Clock:
    def __init__(self, agenda, ring):
        self.offset_ms = 0
        self._agenda, self._ring, self._alarm_ms = agenda, ring, None
        self._timer = Timer(agenda, self._look)

    @property
    def now(self):
        return self._agenda.now + self.offset_ms

    def set_alarm(self, instant):
        self._alarm_ms = instant
        self._timer.set(None if instant is None else instant - self.now)

    def step_to(self, offset_ms, noticed_after_ms):
        self.offset_ms = offset_ms
        if self._alarm_ms is not None:
            self._timer.set(noticed_after_ms)

    def _look(self):
        if self.now < self._alarm_ms:
            self.set_alarm(self._alarm_ms)
        else:
            self._alarm_ms = None
            self._ring()
