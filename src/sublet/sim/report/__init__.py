"""What a replay comes to: its figures, its schedule, a table of its leases and a page to look at."""

from collections.abc import Sequence

from sublet.sim.outcome import Outcome
from sublet.sim.report.leases import csv_lines, reason, schedule_lines
from sublet.sim.report.totals import figures
from sublet.sim.trace import Trace

__all__ = ["csv_lines", "figures", "html_page", "reason", "schedule_lines"]


def html_page(title: str, trace: Trace, runs: Sequence[tuple[str, list[Outcome]]]) -> str:
    """One page that needs nothing else, on which named replays of the trace are compared."""
    # Jinja takes longer to import than a short replay takes to run.
    from sublet.sim.report.page import render

    return render(title, trace, runs)
