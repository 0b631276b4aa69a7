"""Replays SWF traces beside a reference simulator, and compares every start time and the CPU time.

    python benchmarks/replay.py REFERENCE.py TRACE... [--policy easy ...]

The reference is run as `REFERENCE.py TRACE POLICY --starts FILE`, with a policy from POLICIES, and writes
a job's id and start on each line of FILE. CPU time is that of the whole process, best of three, without
the files.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

POLICIES = {
    "off": ("--backfill=off", "fcfs"),
    "easy": ("--backfill=easy", "easy"),
    "conservative": ("--backfill=conservative", "conservative"),
    "smallest": ("--order=smallest", "easy-saf-24"),
}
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


def timed(ours: list[str], theirs: list[str]) -> str:
    times = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(RUNS)]
    mine, peer = map(min, zip(*times, strict=True))
    return f"{mine:10.2f}{peer:8.2f}{mine / peer:7.1f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reference")
    parser.add_argument("traces", nargs="+")
    parser.add_argument("--policy", nargs="+", choices=POLICIES, default=list(POLICIES))
    parser.add_argument("--beside", help="an LWF workload, timed against the reference on the first trace")
    options = parser.parse_args()

    differences = 0
    print(f"{'trace':26}{'policy':14}{'jobs':>8}{'differ':>8}{'Sublet s':>10}{'peer s':>8}{'ratio':>7}")
    for trace in options.traces:
        for policy in options.policy:
            option, its_name = POLICIES[policy]
            ours = [sys.executable, "-m", "sublet", "simulate", trace, option]
            theirs = [sys.executable, options.reference, trace, its_name]
            jobs, differing = differing_starts(ours, theirs)
            print(f"{Path(trace).name:26}{policy:14}{jobs:8}{differing:8}{timed(ours, theirs)}")
            differences += differing
    if options.beside:
        ours = [sys.executable, "-m", "sublet", "simulate", options.beside]
        theirs = [sys.executable, options.reference, options.traces[0], "easy"]
        print(f"{Path(options.beside).name:56}{timed(ours, theirs)}")
    return int(differences > 0)


if __name__ == "__main__":
    sys.exit(main())
