"""Where and when a lease runs."""

from typing import NamedTuple

from sublet.model.host import CellId

Interval = tuple[int, int]
"""Half-open: the start belongs to it, and the end does not."""

Runs = tuple[Interval, ...]


class Plan(NamedTuple):
    """The lease has its cores during each run, and is frozen between them, keeping all else.

    ::

        cores    ████████      ██████████
        memory   ████████████████████████
                 start   pause resume   end (KILL)
    """

    cells: tuple[CellId, ...]
    """One for each part."""
    runs: Runs
    """Past runs too. Together they last for the duration and the grace period."""
    cut_ms: int = 0
    """The work that it has no room for: after an eviction, or after an outage that cost it time."""
    paused_until_ms: int = 0
    """The end of a pause that the owner asked for. Nothing resumes the lease earlier."""

    @property
    def start_ms(self) -> int:
        return self.runs[0][0]

    @property
    def end_ms(self) -> int:
        return self.runs[-1][1]

    @property
    def hosts(self) -> tuple[str, ...]:
        return tuple(cell.host for cell in self.cells)

    def run_at(self, instant_ms: int) -> Interval | None:
        return next((run for run in self.runs if run[0] <= instant_ms < run[1]), None)

    def next_change(self, after_ms: int) -> int | None:
        """The next start, pause, resume or end."""
        for start, end in self.runs:
            if end > after_ms:
                return start if start > after_ms else end
        return None

    def left_ms(self, since_ms: int) -> int:
        """The running time that is planned from an instant on."""
        return sum(end - max(start, since_ms) for start, end in self.runs if end > since_ms)

    def stop_ms(self, grace_ms: int) -> int:
        """When TERM is due: with one grace period of running time left."""
        for start, end in reversed(self.runs):
            if end - start >= grace_ms:
                return end - grace_ms
            grace_ms -= end - start
        return self.start_ms

    def runs_before(self, instant_ms: int) -> Runs:
        """The runs up to an instant. The first stays even if it is empty, since it marks the start."""
        later = (run for run in self.runs[1:] if run[0] < instant_ms)
        return tuple((min(start, instant_ms), min(end, instant_ms)) for start, end in (self.runs[0], *later))

    def continued(self, since_ms: int, runs: Runs) -> "Plan":
        """The same plan up to an instant, and these runs from then on."""
        *earlier, last = self.runs_before(since_ms)
        if runs and runs[0][0] == last[1]:
            last, runs = (last[0], runs[0][1]), runs[1:]
        return self._replace(runs=(*earlier, last, *runs))
