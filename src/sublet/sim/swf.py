"""The Standard Workload Format of the Parallel Workloads Archive: a job a line, in 18 columns."""

import re
from collections.abc import Sequence
from pathlib import Path

from sublet.model.errors import BadInput, quoted
from sublet.model.units import DURATION_MAX_MS, SECOND
from sublet.sim.trace import Job, Trace, numbered_lines

CPUS_MAX = 100_000_000

_COLUMNS = {
    0: "job number",
    1: "submit time",
    3: "run time",
    4: "allocated processors",
    7: "requested processors",
    8: "requested time",
}
_USER_COLUMN = 11
_COLUMNS_IN_A_ROW = 18
_SECONDS_MAX = 10 * DURATION_MAX_MS // SECOND
_MAX_PROCS = re.compile(r"[;#\s]*MaxProcs\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)


def read_swf(paths: Sequence[Path], cpus: int | None) -> Trace:
    """The usable jobs of all the files, by arrival. With several files, ids are `FILE:ID`, from file 1."""
    files = [_File(path, f"{n}:" if len(paths) > 1 else "") for n, path in enumerate(paths, 1)]
    trace = Trace(cpus or _cpus_in_headers(files))
    for file in files:
        for job in file.jobs:
            if job.arrival_ms < 0:
                trace.dropped["no submit time"] += 1
            elif job.run_ms <= 0:
                trace.dropped["no run time"] += 1
            elif job.cpus <= 0:
                trace.dropped["no processors"] += 1
            elif job.cpus > trace.cpus:
                trace.dropped["more processors than the host"] += 1
            else:
                trace.jobs.append(job)
    trace.jobs.sort(key=lambda job: job.arrival_ms)
    return trace


def _cpus_in_headers(files: list["_File"]) -> int:
    cpus = max(file.max_procs for file in files)
    if not 0 < cpus <= CPUS_MAX:
        raise BadInput(f"{files[0].path} has no usable MaxProcs header. Give the host's size with --cpus.")
    return cpus


class _File:
    def __init__(self, path: Path, id_prefix: str) -> None:
        self.path = path
        self.max_procs = 0
        self.jobs: list[Job] = []
        self._id_prefix = id_prefix
        self._line_of: dict[int, int] = {}
        for number, line in numbered_lines(path):
            fields = line.split()
            if not fields:
                continue
            if fields[0][0] not in ";#":
                self._read_row(number, fields)
            elif not self.max_procs and (header := _MAX_PROCS.match(line)):
                self.max_procs = int(header[1])
        if not self.jobs:
            raise BadInput(f"{path} holds no jobs. An SWF file has a line of 18 numbers for each.")

    def _read_row(self, number: int, fields: list[str]) -> None:
        if len(fields) < _COLUMNS_IN_A_ROW:
            raise self._broken(
                number, f"an SWF row has {_COLUMNS_IN_A_ROW} columns, and this has {len(fields)}"
            )
        try:
            values = [int(fields[column]) for column in _COLUMNS]
        except ValueError:
            values = [self._whole_part(number, column, fields[column]) for column in _COLUMNS]
        job, submit, run, allocated, wanted, requested = values
        if max(submit, run, requested) > _SECONDS_MAX:
            raise self._broken(number, "a time is more than 1,000 years. SWF counts in seconds")
        first_line = self._line_of.setdefault(job, number)
        if first_line != number:
            raise self._broken(number, f"job {job} is on line {first_line} too")
        if requested <= 0:
            requested = run
        self.jobs.append(
            Job(
                f"{self._id_prefix}{job}",
                submit * SECOND,
                wanted if wanted > 0 else allocated,
                requested * SECOND,
                min(run, requested) * SECOND,
                fields[_USER_COLUMN],
            )
        )

    def _whole_part(self, number: int, column: int, text: str) -> int:
        try:
            return int(float(text))
        except (ValueError, OverflowError):
            cause = f"the {_COLUMNS[column]} (column {column + 1}) is {quoted(text)}, which is not a number"
            raise self._broken(number, cause) from None

    def _broken(self, number: int, cause: str) -> BadInput:
        return BadInput(f"{self.path}, line {number}: {cause}. Mend the line, or comment it out with ';'.")
