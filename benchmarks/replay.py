"""Replays SWF traces beside a reference simulator, and compares every start time and the CPU time.

    python benchmarks/replay.py REFERENCE.py TRACE... [--backfill easy ...]

The reference is run as `REFERENCE.py TRACE fcfs|easy|conservative --starts FILE`, and writes a job's id
and start on each line of FILE. CPU time is that of the whole process, best of three, without the files.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

POLICY_NAMES = {"off": "fcfs", "easy": "easy", "conservative": "conservative"}
RUNS = 3


def cpu_seconds(command: list[str]) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return used() - before


def differing_starts(ours: list[str], theirs: list[str]) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as folder:
        schedule, starts = Path(folder, "schedule"), Path(folder, "starts")
        cpu_seconds([*ours, "--schedule", str(schedule)])
        cpu_seconds([*theirs, "--starts", str(starts)])
        found = {
            row["id"]: row["spans"][0]["start"] for row in map(json.loads, schedule.read_text().splitlines())
        }
        wanted = {job: int(start) for job, start in map(str.split, starts.read_text().splitlines())}
    return len(wanted), sum(found.get(job) != wanted.get(job) for job in found | wanted)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reference")
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--backfill", nargs="+", choices=POLICY_NAMES, default=list(POLICY_NAMES))
    options = parser.parse_args()

    differences = 0
    print(f"{'trace':26}{'backfill':14}{'jobs':>8}{'differ':>8}{'Sublet s':>10}{'peer s':>8}{'ratio':>7}")
    for trace in options.traces:
        for backfill in options.backfill:
            ours = [sys.executable, "-m", "sublet", "simulate", trace, "--backfill", backfill]
            theirs = [sys.executable, options.reference, trace, POLICY_NAMES[backfill]]
            jobs, differing = differing_starts(ours, theirs)
            times = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(RUNS)]
            mine, peer = map(min, zip(*times, strict=True))
            name = Path(trace).name
            print(f"{name:26}{backfill:14}{jobs:8}{differing:8}{mine:10.2f}{peer:8.2f}{mine / peer:7.1f}")
            differences += differing
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
