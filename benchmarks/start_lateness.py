"""How late a booking's command starts when it must first freeze a job that keeps every core busy.

    python benchmarks/start_lateness.py [--starts 20] [--fallback]

The peer is the least that any launcher could do: sleep until the instant, then start the same command,
against the same load. Lateness is the command's own reading of the clock, less the promised start.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from sublet.model.times import parse_stamp

TARGET_MS = 250
CLOCK = ["date", "+%s%N"]


def sublet(*arguments: object) -> Any:
    command = [sys.executable, "-m", "sublet", "--json", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


@contextmanager
def busy_pool(*, fallback: bool) -> Iterator[int]:
    with tempfile.TemporaryDirectory() as home:
        os.environ["SUBLET_HOME"] = home
        os.environ.pop("SUBLET_SERVER", None)
        Path(home, "sublet.toml").write_text('[host]\nconfinement = "fallback"' if fallback else "")
        cpus = sublet("hosts")[0]["cpus"]
        spin = f"for n in $(seq {cpus}); do while :; do :; done & done; wait"
        job = sublet("run", "-d", "-c", cpus, "--", "sh", "-c", spin)["id"]
        try:
            yield cpus
        finally:
            sublet("cancel", job)
            while sublet("ls"):
                time.sleep(0.1)
            sublet("server", "stop")


def booked_lateness_ms(cpus: int) -> float:
    lease = sublet("book", "--at", "+3s", "-t", "2s", "--dedicated", "-c", cpus, "--", *CLOCK)
    sublet("wait", lease["id"])
    return int(sublet("logs", lease["id"])["stdout"]) / 1e6 - parse_stamp(lease["start"])


def bare_lateness_ms() -> float:
    due_ns = time.time_ns() + 200_000_000
    time.sleep((due_ns - time.time_ns()) / 1e9)
    return (int(subprocess.run(CLOCK, capture_output=True, check=True).stdout) - due_ns) / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--fallback", action="store_true", help="confine without cgroups")
    options = parser.parse_args()

    with busy_pool(fallback=options.fallback) as cpus:
        print(f"{options.starts} starts on {cpus} CPUs, freezing by {sublet('doctor')['enforces']['freeze']}")
        pairs = [(booked_lateness_ms(cpus), bare_lateness_ms()) for _ in range(options.starts)]
    booked, bare = zip(*pairs, strict=True)
    for name, figures in (("Sublet", booked), ("sleep, then start", bare)):
        print(f"{name:18} median {median(figures):6.1f} ms   worst {max(figures):6.1f} ms")
    print(f"ratio of medians {median(booked) / median(bare):.1f}; the target is a worst of {TARGET_MS} ms")
    return int(max(booked) > TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
