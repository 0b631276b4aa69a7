"""What a replay comes to: its figures and its schedule."""

import json
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean

from sublet.model.units import SECOND
from sublet.sim.replay import HOST, Outcome
from sublet.sim.trace import Trace

# Slowdown counts a shorter job as if it ran this long, or the shortest jobs would decide the mean.
_SLOWDOWN_BOUND_MS = 10 * SECOND


def figures(trace: Trace, outcomes: list[Outcome]) -> dict[str, float]:
    counts: dict[str, float] = {"leases": len(outcomes), "refused": 0}
    if not outcomes:
        return counts
    waits = [runs[0][0] - job.arrival_ms for job, runs in outcomes]
    turnarounds = [runs[-1][1] - job.arrival_ms for job, runs in outcomes]
    slowdowns = [
        max(1, turnaround / max(job.run_ms, _SLOWDOWN_BOUND_MS))
        for turnaround, (job, _) in zip(turnarounds, outcomes, strict=True)
    ]
    last_end = max(runs[-1][1] for _, runs in outcomes)
    offered = trace.cpus * (last_end - outcomes[0].job.arrival_ms)
    return counts | {
        "mean_wait_s": round(fmean(waits) / SECOND),
        "max_wait_s": round(max(waits) / SECOND),
        "mean_turnaround_s": round(fmean(turnarounds) / SECOND),
        "max_turnaround_s": round(max(turnarounds) / SECOND),
        "mean_bounded_slowdown": round(fmean(slowdowns), 2),
        "last_end_s": round(last_end / SECOND),
        "pauses": sum(len(runs) - 1 for _, runs in outcomes),
        "lost_part_s": 0,
        "utilisation": round(sum(job.run_ms * job.cpus for job, _ in outcomes) / offered, 4),
    }


def schedule_lines(outcomes: list[Outcome]) -> Iterator[str]:
    """A line of JSON for each job, in the trace's own ids and seconds."""
    for job, runs in outcomes:
        spans = [_span("run", *runs[0])]
        for (_, paused), (resumed, end) in pairwise(runs):
            spans += [_span("frozen", paused, resumed), _span("run", resumed, end)]
        yield json.dumps({"id": job.id, "state": "done", "spans": spans}) + "\n"


def _span(kind: str, start_ms: int, end_ms: int) -> dict[str, object]:
    return {"kind": kind, "start": _seconds(start_ms), "end": _seconds(end_ms), "hosts": [HOST]}


def _seconds(instant_ms: int) -> float:
    return instant_ms / SECOND if instant_ms % SECOND else instant_ms // SECOND
