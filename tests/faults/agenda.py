"""True time, and all that is due in it. What is due at one instant happens in the order that it was set."""

from heapq import heappop, heappush
from itertools import count


class Entry:
    def __init__(self, act, arguments):
        self.act, self.arguments = act, arguments

    def cancel(self):
        self.act = None


class Agenda:
    def __init__(self, now):
        self.now = now
        self._entries, self._numbers = [], count()

    def after(self, delay_ms, act, *arguments):
        entry = Entry(act, arguments)
        heappush(self._entries, (self.now + max(delay_ms, 0), next(self._numbers), entry))
        return entry

    def until(self, instant):
        """Moves time on, and yields each entry as it comes due."""
        while self._entries and self._entries[0][0] <= instant:
            due_ms, _, entry = heappop(self._entries)
            if entry.act:
                self.now = due_ms
                yield entry
        self.now = instant


class Timer:
    """One entry that is set again and again."""

    def __init__(self, agenda, act):
        self._agenda, self._act, self._entry, self._due_ms = agenda, act, None, None

    def set(self, delay_ms):
        """With None it is off."""
        due_ms = None if delay_ms is None else self._agenda.now + max(delay_ms, 0)
        if due_ms == self._due_ms:
            return
        if self._entry:
            self._entry.cancel()
        self._due_ms = due_ms
        self._entry = None if due_ms is None else self._agenda.after(delay_ms, self._ring)

    def _ring(self):
        self._entry = self._due_ms = None
        self._act()
