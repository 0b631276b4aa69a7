"""The spread of a fixed computation's run time beside noisy neighbours, on shared and on dedicated CPUs.

    python benchmarks/neighbour.py [--runs 60]

The neighbours are four shared leases on a host with a ratio of 4, each as wide as leaves a core free, that
spin together in bursts of random length. It needs two cores, and the peer is the same machine left idle.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, median, stdev

COMPUTATION = """
import sys, time
for _ in range(int(sys.argv[1])):
    start = time.perf_counter()
    sum(number * number for number in range(4_000_000))
    print(time.perf_counter() - start)
"""
NOISE = """
import os, random, time
choose = random.Random(1)
while True:
    until = time.monotonic() + choose.uniform(0.1, 1)
    for _ in range(os.cpu_count()):
        if not os.fork():
            while time.monotonic() < until:
                pass
            os._exit(0)
    for _ in range(os.cpu_count()):
        os.wait()
    time.sleep(choose.uniform(0.1, 1))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", default="60")
    runs = parser.parse_args().runs

    with tempfile.TemporaryDirectory() as home:
        Path(home, "sublet.toml").write_text("[host]\nratio = 4")

        def sublet(*arguments: object) -> str:
            command = [sys.executable, "-m", "sublet", *map(str, arguments)]
            environment = os.environ | {"SUBLET_HOME": home}
            return subprocess.check_output(
                command, env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True
            )

        def timed(*options: str) -> list[float]:
            return [
                float(each)
                for each in sublet("run", *options, "--", sys.executable, "-c", COMPUTATION, runs).split()
            ]

        try:
            host = json.loads(sublet("hosts", "--json"))[0]
            results = {"idle machine": timed()}
            width = host["cpus"] - host["cells"][0]["threads_per_core"]
            noise = [
                sublet("run", "-d", "-c", width, "--", sys.executable, "-c", NOISE).strip() for _ in range(4)
            ]
            try:
                results |= {"shared": timed(), "dedicated": timed("--dedicated")}
            finally:
                sublet("cancel", *noise)
        finally:
            sublet("server", "stop")

    idle = median(results["idle machine"])
    print(f"{'':14}{'median ms':>10}{'worst ms':>10}{'deviation':>11}{'median / idle':>15}")
    for name, times in results.items():
        middle, spread = median(times), stdev(times) / mean(times)
        print(f"{name:14}{middle * 1000:10.0f}{max(times) * 1000:10.0f}{spread:11.1%}{middle / idle:15.2f}")


if __name__ == "__main__":
    main()
