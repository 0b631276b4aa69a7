import random

import pytest

from sublet.model.errors import BadInput
from sublet.sim.traces import read_traces
from tests.sim.samples import batch_job, read, saved

FIRST = {
    "JobID": "11",
    "JobName": "train",
    "User": "ana",
    "Account": "vision",
    "Submit": "2027-01-05T10:00:00",
    "Start": "2027-01-05T10:00:30",
    "End": "2027-01-05T10:10:30",
    "Elapsed": "00:10:00",
    "SubmitLine": "sbatch train.sh",
    "Timelimit": "1-02:00:00",
    "NCPUS": "4",
    "State": "COMPLETED",
    "WorkDir": "/home/ana",
}
SECOND = FIRST | {"JobID": "12_3", "User": "bo", "Submit": "2027-01-05T10:00:20", "Timelimit": "05:00"}
JOBS = [
    batch_job("11", 0, 4, 26 * 3600, 600, "ana", "vision"),
    batch_job("12_3", 20, 4, 300, 300, "bo", "vision"),
]


def dump(*rows, columns=tuple(FIRST), separator="|", end="\n"):
    lines = [columns, *([row[name] for name in columns] for row in rows)]
    return "".join(separator.join(line) + end for line in lines)


def without(*names):
    return [name for name in FIRST if name not in names]


@pytest.mark.parametrize(
    "data",
    [
        dump(FIRST, SECOND),
        dump(SECOND, FIRST, end="|\r\n"),
        dump(FIRST, SECOND).replace("JobID", "Job ID").encode("utf-16"),
        dump(FIRST, SECOND, columns=without("Elapsed")),
        dump(FIRST, SECOND, columns=without("Start", "End", "State")),
        dump(FIRST | {"JobName": '"a, b"'}, SECOND, separator=","),
        "$ sacct -P\n\n" + dump(FIRST) + dump(SECOND),
        dump(FIRST | {"JobName": "a|b||c", "SubmitLine": "env | sort"}, SECOND | {"WorkDir": "/a|b"}),
        dump(FIRST | {"SubmitLine": "if a\n\n  b | c | d | e | f | g\nfi"}, SECOND),
        dump(FIRST | {"WorkDir": "/two\nlines"}, SECOND),
        *(dump(FIRST, SECOND, columns=random.Random(seed).sample([*FIRST], len(FIRST))) for seed in range(3)),
    ],
    ids=range(13),
)
def test_a_dump_gives_the_same_jobs_whatever_its_columns_and_free_text(tmp_path, data):
    trace = read(tmp_path, data, cpus=8)

    assert (trace.jobs, trace.dropped) == (JOBS, {})


def test_raw_columns_and_trackable_resources_serve_as_well(tmp_path):
    data = "JobIDRaw|Submit|ElapsedRaw|TimelimitRaw|ReqCPUS|AllocTRES\n"
    data += "5|1800000000|90|2|1|billing=9,cpu=6,mem=1G\n"

    assert read(tmp_path, data, cpus=8).jobs == [batch_job("5", 0, 6, 120, 90)]


@pytest.mark.parametrize("limit", ["UNLIMITED", "Partition_Limit", ""])
def test_a_job_without_a_limit_asks_for_its_run_time(tmp_path, limit):
    (job,) = read(tmp_path, dump(FIRST | {"Timelimit": limit}), cpus=8).jobs

    assert job.term.duration_ms == job.run_ms == 600_000


def test_rows_that_cannot_be_used_are_counted_by_reason(tmp_path):
    changes = [
        {"JobID": "11.batch"},
        {"JobID": "13_[4-9%2]", "Start": "Unknown", "End": "Unknown", "State": "PENDING"},
        {"JobID": "14", "Start": "None", "State": "CANCELLED by 500"},
        {"JobID": "15", "End": "Unknown", "State": "RUNNING"},
        {"JobID": "16", "Elapsed": "00:00:00"},
        {"JobID": "17", "NCPUS": "0"},
        {"JobID": "18", "NCPUS": "1.50K"},
        {"JobID": "19", "Submit": "Unknown"},
        {"JobID": "20", "Elapsed": "long"},
        {},
    ]

    trace = read(tmp_path, dump(FIRST, *(FIRST | change for change in changes), SECOND), cpus=8)

    assert trace.jobs == JOBS
    assert trace.dropped == {
        "only a step of a job": 1,
        "no start": 2,
        "no end yet": 1,
        "no run time": 1,
        "no processors": 1,
        "more processors than the host": 1,
        "no submit time": 1,
        "fields that do not match the header": 1,
        "a copy on an earlier line": 1,
    }


@pytest.mark.parametrize("kept", [15, 50, 100])
def test_a_row_that_is_cut_short_is_counted_and_spoils_no_other(tmp_path, kept):
    header, first, second = dump(FIRST, SECOND).splitlines()
    cut = first.replace("11|", "10|")[:kept]

    trace = read(tmp_path, "\n".join([header, first, cut, second]), cpus=8)

    assert (trace.jobs, trace.dropped) == (JOBS, {"fields that do not match the header": 1})


def test_a_row_whose_owner_could_be_either_of_two_fields_is_not_guessed(tmp_path):
    columns = ["JobID", "Submit", "Elapsed", "NCPUS", "JobName", "User", "WorkDir"]

    trace = read(tmp_path, dump(FIRST, SECOND | {"JobName": "a|b"}, columns=columns), cpus=8)

    assert trace.dropped == {"fields that do not match the header": 1}


def test_each_run_of_a_requeued_job_is_kept(tmp_path):
    trace = read(tmp_path, dump(FIRST, FIRST | {"Start": "2027-01-05T11:00:00"}), cpus=8)

    assert [job.id for job in trace.jobs] == ["11", "11#2"]


def test_several_dumps_count_from_the_first_submit_of_all(tmp_path):
    paths = [saved(tmp_path, dump(SECOND), "late"), saved(tmp_path, dump(FIRST), "early")]

    jobs = read_traces(paths, cpus=8).jobs

    assert [(job.id, job.arrival_ms) for job in jobs] == [("2:11", 0), ("1:12_3", 20_000)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (dump(FIRST), "Give the host's size with --cpus"),
        (dump(), "holds no jobs"),
        (dump(FIRST, columns=without("Submit", "NCPUS")), "line 1: the header has no Submit or NCPUS"),
        (dump(FIRST | {"Submit": "05/01/2027 10:00"}), "line 2: '05/01/2027 10:00' is not how sacct writes"),
        (dump(FIRST, separator="   "), "line 1: .* `sacct -a -X -P"),
        (dump(FIRST).partition("\n")[2], "line 1: .* without a header"),
    ],
    ids=range(6),
)
def test_a_dump_that_cannot_be_read_names_the_way_out(tmp_path, data, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, data)
