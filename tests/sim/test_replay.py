"""Replays against the textbook rules, worked out a second at a time."""

import gzip
import json
import os
import pty
import random
from collections import Counter, namedtuple
from contextlib import suppress

import pytest

from sublet.model.lease import OnPreempt
from sublet.model.policy import Policy, parse_backfill
from sublet.sim.replay import Setup, replay
from sublet.sim.trace import Trace
from tests.pools import Pool
from tests.sim.samples import batch_job, hosts, lease, workload
from tests.sim.test_swf import CLEAN, row

CPUS = 8
Row = namedtuple("Row", "id arrival cpus requested run")


def seeded_jobs(seed):
    choose, arrival, jobs = random.Random(seed), 0, []
    for number in range(80):
        arrival += choose.choice([0, 0, 1, 2, 9])
        requested = choose.randint(1, 15)
        run = choose.choice([requested, choose.randint(1, requested)])
        jobs.append(batch_job(str(number), arrival, choose.randint(1, CPUS), requested, run))
    return jobs


def textbook_starts(jobs, backfill):
    jobs = [
        Row(j.id, j.arrival_ms // 1000, j.shape.cpus, j.term.duration_ms // 1000, j.run_ms // 1000)
        for j in jobs
    ]
    starts, holds, now = {}, {}, 0

    def earliest(job, running):
        taken = Counter()
        for other, start in [*((other, starts[other]) for other in running), *holds.items()]:
            taken.update(
                dict.fromkeys(range(start, start + other.requested) if other != job else (), other.cpus)
            )
        fitting = (
            t
            for t in range(now, 10**6)
            if all(taken[u] + job.cpus <= CPUS for u in range(t, t + job.requested))
        )
        return next(fitting)

    while len(starts) < len(jobs):
        running = [job for job, start in starts.items() if start + job.run > now]
        has_an_end = any(start + job.run == now for job, start in starts.items())
        waiting = [job for job in jobs if job.arrival <= now and job not in starts]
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
    outcomes = replay(
        Trace(hosts(CPUS), seeded_jobs(seed)), Setup(Policy(parse_backfill(backfill)), OnPreempt.NEVER)
    )

    assert [each.runs[0].start_ms / 1000 for each in outcomes] == textbook_starts(seeded_jobs(seed), backfill)


@pytest.mark.parametrize("backfill", ["easy", "conservative"])
def test_with_freezing_each_job_still_runs_its_real_time_and_the_host_is_never_overfull(backfill):
    outcomes = replay(
        Trace(hosts(CPUS), seeded_jobs(0)), Setup(Policy(parse_backfill(backfill)), OnPreempt.FREEZE)
    )

    busy = Counter()
    for outcome in outcomes:
        job, runs = outcome.job, [span[1:3] for span in outcome.runs]
        assert sum(end - start for start, end in runs) == job.run_ms
        assert runs[0][0] >= job.arrival_ms
        busy.update({second: job.shape.cpus for start, end in runs for second in range(start, end, 1000)})
    assert max(busy.values()) == CPUS
    assert any(len(each.runs) > 1 for each in outcomes)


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


def test_a_result_goes_to_standard_output_or_into_a_compressed_file(pool):
    pool.sublet("simulate", "trace.swf", "--csv", "out.csv.gz")

    printed = pool.sublet("simulate", "trace.swf", "--csv", "-").stdout

    assert (
        printed.splitlines()
        == gzip.decompress((pool.folder / "out.csv.gz").read_bytes()).decode().splitlines()
    )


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


def test_repeated_options_are_compared_side_by_side_and_give_what_each_gives_alone(pool):
    options = ("--backfill", "off", "--backfill", "easy", "--order", "arrival", "--order", "smallest")

    compared = pool.json("simulate", "trace.swf", *options, "--report", "out.html")

    assert [each.pop("settings") for each in compared][1] == {"backfill": "off", "order": "smallest"}
    assert compared[3] == pool.json("simulate", "trace.swf", "--order", "smallest")
    assert "backfill easy, order smallest" in (pool.folder / "out.html").read_text()
    assert "Mean bounded slowdown" in pool.sublet("simulate", "trace.swf", *options).stdout
    assert "one replay" in pool.sublet("simulate", "trace.swf", *options, "--csv", "out.csv", code=2).stderr


def test_a_site_file_gives_the_hosts_quotas_and_rates(pool):
    (pool.folder / "jobs.lwf").write_text(workload(*(lease(number) for number in range(4)), on=""))
    (pool.folder / "site.toml").write_text(
        '[host]\nmemory = "8G"\n[hosts.n]\ncount = 3\ncpus = 2\n[hosts.big]\ncpus = "0-7"\n'
        '[rates]\ncpu_hour = 1.5\n[quotas.user."*"]\nleases = 2\n'
    )

    figures = pool.json("simulate", "jobs.lwf", "--site", "site.toml", "--csv", "out.csv")

    assert figures.items() >= {"cpus": 14, "last_end_s": 7200, "price": 6}.items()
    assert len((pool.folder / "out.csv").read_text().splitlines()) == 5


def test_boot_teardown_and_slowdown_lengthen_a_job(pool):
    (pool.folder / "jobs.lwf").write_text(workload(lease()))

    figures = pool.json("simulate", "jobs.lwf", "--boot", "20s", "--teardown", "10s", "--slowdown", "50%")

    assert figures["last_end_s"] == 20 + 5400 + 10


def test_added_bookings_depend_on_the_seed_alone(pool):
    (pool.folder / "long.swf").write_text("".join(row(n, 600 * n, 3000, 2, 4000) for n in range(300)))
    options = ("long.swf", "--cpus", 16, "--book", "20%", "--on-preempt", "freeze", "--seed")

    first, again, other = (pool.json("simulate", *options, seed) for seed in (1, 1, 2))

    assert first == again != other
    assert min(first["bookings"], first["pauses"]) > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("--order", "smalest"), "Did you mean smallest?"),
        (("--save-rate", "50"), "not a rate"),
        (("--book", "0.2"), "not a percentage"),
        (("--stage", "broadcast"), "not known"),
        (("--site", "absent.toml"), "absent.toml"),
        (("--site", "trace.swf"), "not valid TOML"),
        (("--csv", "out", "--schedule", "out"), "would overwrite"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(pool, options, cause):
    assert cause in pool.sublet("simulate", "trace.swf", *options, code=2).stderr


def test_a_refusal_is_told_in_the_traces_own_ids_and_seconds(pool):
    (pool.folder / "clash.lwf").write_text("0 100 50 50 1 1 512 0 a.img 10\n" * 2)

    said = pool.sublet("simulate", "clash.lwf", "--cpus", 1).stdout

    assert "Job 2. There is no room at 100 s: job 1 has booked the CPUs from 100 s to 150 s." in said
