"""The spread of a fixed computation's run time beside noisy neighbours, on shared and on dedicated CPUs.

    python -m benchmarks.neighbour [--runs 60]

The neighbours are four shared leases on a host with a ratio of 4, each as wide as leaves a core free, that
spin together in bursts of random length. It needs two cores, and the peer is the same machine left idle.
"""

import argparse
import sys
from statistics import mean, median, stdev

from benchmarks.servers import personal_pool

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

    with personal_pool("[host]\nratio = 4") as pool:

        def start(program: str, *options: object) -> int:
            return pool.sublet("run", "-d", *options, "--", sys.executable, "-c", program, runs)["id"]

        def timed(*options: str) -> list[float]:
            pool.client.wait(lease := start(COMPUTATION, *options))
            return list(map(float, pool.sublet("logs", lease)["stdout"].split()))

        host = pool.client.hosts()[0]
        results = {"idle machine": timed()}
        for _ in range(4):
            start(NOISE, "-c", host["cpus"] - host["cells"][0]["threads_per_core"])
        results |= {"shared": timed(), "dedicated": timed("--dedicated")}

    idle = median(results["idle machine"])
    print(f"{'':14}{'median ms':>10}{'worst ms':>10}{'deviation':>11}{'median / idle':>15}")
    for name, times in results.items():
        middle, spread = median(times), stdev(times) / mean(times)
        print(f"{name:14}{middle * 1000:10.0f}{max(times) * 1000:10.0f}{spread:11.1%}{middle / idle:15.2f}")


if __name__ == "__main__":
    main()
