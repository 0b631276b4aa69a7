"""Replays against the textbook rules, worked out a second at a time."""

import json
import os
import pty
import random
from collections import Counter
from contextlib import suppress

import pytest

from sublet.model.lease import OnPreempt
from sublet.model.policy import Policy, parse_backfill
from sublet.sim.replay import replay
from sublet.sim.trace import Job, Trace
from tests.pools import Pool
from tests.sim.test_swf import CLEAN, row

CPUS = 8


def seeded_jobs(seed, scale):
    choose, arrival, jobs = random.Random(seed), 0, []
    for number in range(80):
        arrival += choose.choice([0, 0, 1, 2, 9])
        requested = choose.randint(1, 15)
        run = choose.choice([requested, choose.randint(1, requested)])
        jobs.append(
            Job(str(number), arrival * scale, choose.randint(1, CPUS), requested * scale, run * scale, "")
        )
    return jobs


def textbook_starts(jobs, backfill):
    starts, holds, now = {}, {}, 0

    def earliest(job, running):
        taken = Counter()
        for other, start in [*((other, starts[other]) for other in running), *holds.items()]:
            taken.update(
                dict.fromkeys(range(start, start + other.requested_ms) if other != job else (), other.cpus)
            )
        fitting = (
            t
            for t in range(now, 10**6)
            if all(taken[u] + job.cpus <= CPUS for u in range(t, t + job.requested_ms))
        )
        return next(fitting)

    while len(starts) < len(jobs):
        running = [job for job, start in starts.items() if start + job.run_ms > now]
        has_an_end = any(start + job.run_ms == now for job, start in starts.items())
        waiting = [job for job in jobs if job.arrival_ms <= now and job not in starts]
        if backfill != "conservative":
            holds.clear()
        for job in waiting:
            start = earliest(job, running) if job not in holds or has_an_end else holds[job]
            holds.pop(job, None)
            if start == now and not (backfill == "off" and holds):
                starts[job] = now
                running.append(job)
            elif backfill == "conservative" or len(holds) < {"off": 1, "easy": 1, "3": 3}[backfill]:
                holds[job] = start
        now += 1
    return [starts[job] for job in jobs]


@pytest.mark.parametrize("backfill", ["off", "easy", "3", "conservative"])
@pytest.mark.parametrize("seed", range(3))
def test_every_start_is_the_textbooks(backfill, seed):
    outcomes = replay(Trace(CPUS, seeded_jobs(seed, 1000)), Policy(parse_backfill(backfill)), OnPreempt.NEVER)

    assert [runs[0][0] / 1000 for _, runs in outcomes] == textbook_starts(seeded_jobs(seed, 1), backfill)


@pytest.mark.parametrize("backfill", ["easy", "conservative"])
def test_with_freezing_each_job_still_runs_its_real_time_and_the_host_is_never_overfull(backfill):
    outcomes = replay(Trace(CPUS, seeded_jobs(0, 1000)), Policy(parse_backfill(backfill)), OnPreempt.FREEZE)

    busy = Counter()
    for job, runs in outcomes:
        assert sum(end - start for start, end in runs) == job.run_ms
        assert runs[0][0] >= job.arrival_ms
        busy.update({second: job.cpus for start, end in runs for second in range(start, end, 1000)})
    assert max(busy.values()) == CPUS
    assert any(len(runs) > 1 for _, runs in outcomes)


@pytest.fixture
def pool():
    pool = Pool()
    (pool.folder / "trace.swf").write_text(CLEAN)
    yield pool
    assert not pool.home.store.exists()
    pool.close()


def test_the_command_prints_figures_and_writes_the_schedule(pool):
    figures = pool.json("simulate", "trace.swf", "--schedule", "out.jsonl")

    lines = [json.loads(line) for line in (pool.folder / "out.jsonl").read_text().splitlines()]
    assert lines[2] == {
        "id": "3",
        "state": "done",
        "spans": [{"kind": "run", "start": 30, "end": 37, "hosts": ["1"]}],
    }
    expected = {
        "leases": 3,
        "mean_wait_s": 8,
        "mean_turnaround_s": 24,
        "mean_bounded_slowdown": 1.73,
        "last_end_s": 37,
    }
    assert figures.items() >= expected.items()
    assert pool.json("simulate", "trace.swf", "--cpus", 4, "--limit", 1)["leases"] == 1


def test_a_broken_row_leaves_an_earlier_schedule_as_it_was(pool):
    (pool.folder / "out.jsonl").write_text("earlier")
    (pool.folder / "trace.swf").write_text(CLEAN + "oops\n")

    assert (
        "trace.swf, line 6" in pool.sublet("simulate", "trace.swf", "--schedule", "out.jsonl", code=2).stderr
    )
    assert (pool.folder / "out.jsonl").read_text() == "earlier"


def test_a_schedule_that_cannot_be_written_is_an_error(pool):
    assert "No space left" in pool.sublet("simulate", "trace.swf", "--schedule", "/dev/full", code=1).stderr
    assert (
        "overwrite the trace"
        in pool.sublet("simulate", "trace.swf", "--schedule", "trace.swf", code=2).stderr
    )


def test_a_long_replay_shows_its_progress_on_a_terminal(pool):
    (pool.folder / "long.swf").write_text("".join(row(n, n, 1, 1, 1) for n in range(12_000)))
    screen, terminal = pty.openpty()

    client = pool.spawn("simulate", "long.swf", "--cpus", 1, "--json", stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)

    assert b"Replaying 12,000 jobs" in shown
    assert json.loads(client.communicate()[0])["leases"] == 12_000
