"""Replays an SWF trace with AccaSim under EASY, and prints how many jobs ran. Run it with AccaSim's Python.

python accasim_replay.py TRACE.swf CPUS
"""

import collections
import collections.abc
import json
import sys
from pathlib import Path


def main(trace: str, cpus: str) -> None:
    # AccaSim imports this from where it stood until Python 3.9.
    collections.Mapping = collections.abc.Mapping
    from accasim.base.allocator_class import FirstFit
    from accasim.base.scheduler_class import EASYBackfilling
    from accasim.base.simulator_class import Simulator

    site = Path(trace).with_name("site.json")
    node = {"core": int(cpus), "mem": int(cpus)}
    site.write_text(json.dumps({"groups": {"all": node}, "resources": {"all": 1}}))
    simulator = Simulator(
        trace,
        str(site),
        EASYBackfilling(FirstFit()),
        scheduling_output=False,
        statistics_output=False,
        show_statistics=False,
        LOG_LEVEL="ERROR",
        RESULTS_FOLDER_PATH=str(site.with_name("results")),
    )
    simulator.start_simulation(system_status=False)
    print(simulator.dispatched_jobs)


if __name__ == "__main__":
    main(*sys.argv[1:])
