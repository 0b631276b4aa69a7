import gzip

import pytest

from sublet.model.errors import BadInput
from tests.sim.samples import batch_job, hosts, read


def row(job, submit, run, cpus, requested, *, allocated=-1):
    return f"{job} {submit} -1 {run} {allocated} -1 -1 {cpus} {requested} -1 1 7 1 -1 -1 -1 -1 -1\n"


CLEAN = (
    "; Computer: Zürich\n; MaxProcs: 8\n"
    + row(1, 5, 10, 2, 20)
    + row(2, 0, 99, -1, 30, allocated=3)
    + row(3, 5, 7, 8, -1)
)
JOBS = [
    batch_job("2", 0, 3, 30, 30, "7", "1"),
    batch_job("1", 5, 2, 20, 10, "7", "1"),
    batch_job("3", 5, 8, 7, 7, "7", "1"),
]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN,
        gzip.compress(CLEAN.encode()),
        gzip.compress(CLEAN.encode("utf-16")),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("latin-1"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\t").rstrip(),
        CLEAN.replace("; MaxProcs: ", ";maxprocs:"),
        CLEAN.replace(" 10 ", " 10.6 ").replace("-1\n", "-1 extra columns\n"),
    ],
    ids=range(11),
)
def test_a_trace_gives_the_same_jobs_however_it_was_saved(tmp_path, data):
    trace = read(tmp_path, data)

    assert (trace.hosts, trace.jobs, trace.dropped) == (hosts(8), JOBS, {})


def test_rows_that_cannot_be_used_are_counted_by_reason(tmp_path):
    unusable = (
        row(4, -1, 5, 1, 5)
        + row(5, 0, 0, 1, 5)
        + row(6, 0, -1, 1, 5)
        + row(7, 0, 5, 0, 5)
        + row(8, 0, 5, 9, 5)
    )

    trace = read(tmp_path, CLEAN + unusable)

    assert trace.jobs == JOBS
    assert trace.dropped == {
        "no submit time": 1,
        "no run time": 2,
        "no processors": 1,
        "more processors than the host": 1,
    }


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (CLEAN + "4 0 0 5\n", "line 6: an SWF row has 18 columns, and this has 4"),
        (CLEAN + row(4, 0, "ten", 1, 5), r"line 6: the run time \(column 4\) is 'ten'"),
        (CLEAN + row(4, "nan", 5, 1, 5), "line 6: the submit time"),
        (CLEAN + row(4, 0, 5, 1, 10**15), "line 6: a time is more than"),
        (CLEAN + row(1, 0, 5, 1, 5), "line 6: job 1 is on line 3 too"),
        (CLEAN + "9" * 2_000_000, "line 6: a line is at most"),
        (gzip.compress(CLEAN.encode())[:-12], "cut short"),
        (row(1, 0, 5, 1, 5), "--cpus"),
        ("; MaxProcs: 8\n", "holds no jobs"),
    ],
    ids=range(9),
)
def test_a_broken_trace_is_refused_with_its_line_and_cause(tmp_path, data, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, data)


def test_jobs_of_one_width_and_limit_share_their_shape_and_term(tmp_path):
    first, second = read(tmp_path, row(1, 0, 5, 2, 9) + row(2, 1, 6, 2, 9), cpus=2).jobs

    assert first.shape is second.shape
    assert first.term is second.term


def test_a_long_trace_keeps_its_line_numbers(tmp_path):
    rows = "".join(row(job, job, 5, 1, 5) for job in range(12_000))

    with pytest.raises(BadInput, match="line 12001: job 7 is on line 8 too"):
        read(tmp_path, rows + row(7, 0, 5, 1, 5))
