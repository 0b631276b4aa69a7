"""What the agent reads: sysfs, its logs and its journal."""

import pytest

from sublet.host.journal import Journal
from sublet.host.machine import read_topology
from sublet.host.streams import Streams
from sublet.model.errors import BadInput


def test_only_online_cpus_and_nodes_that_have_any_are_counted(tmp_path):
    files = {
        "cpu/online": "0-2,4",
        "node/node0/cpulist": "0,2",
        "node/node1/cpulist": "1,3-4",
        "node/node2/cpulist": "",
    }
    files |= {
        f"cpu/cpu{n}/topology/thread_siblings_list": s for n, s in {0: "0,2", 1: "1,3", 2: "0,2"}.items()
    }
    for name, text in files.items():
        file = tmp_path / "sys/devices/system" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")

    topology = read_topology(tmp_path)

    assert (topology.cores, topology.numa_nodes) == (({0, 2}, {1}, {4}), 2)


def test_a_folder_that_is_no_linux_root_is_refused(tmp_path):
    with pytest.raises(BadInput, match="cpu/online"):
        read_topology(tmp_path)


def test_a_torn_log_record_is_passed_over_and_an_unfinished_one_is_waited_for(tmp_path):
    streams = Streams(tmp_path)
    streams.create_log(1, "main")
    streams.log(1, "main").write_bytes(b"\n1b25l.\n\n1dG9y\n2dHdv.\n\n1dGhy")

    first, second = streams.read_output(1, "main", 0)
    assert [(each.stream, each.data) for each in (first, second)] == [("stdout", b"one"), ("stderr", b"two")]

    with streams.log(1, "main").open("ab") as log:
        log.write(b"ZWU=.\n")
    assert [each.data for each in streams.read_output(1, "main", second.next_offset)] == [b"three"]


def test_a_page_that_a_power_cut_left_empty_is_dropped(tmp_path):
    (tmp_path / "1.1").mkdir()
    (tmp_path / "1.1/page.json").touch()

    assert list(Journal(tmp_path).pages()) == []
    assert list(tmp_path.iterdir()) == []
