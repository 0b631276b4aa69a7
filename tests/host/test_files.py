"""What the agent reads: its logs and its journal."""

from pathlib import Path

import pytest

from sublet.host.cgroups import Roots
from sublet.host.journal import Journal, Page
from sublet.host.logic.workload import Workload
from sublet.host.streams import Streams
from sublet.model.errors import Unavailable
from sublet.protocol.orders import Attempt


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


def test_a_crash_while_a_page_is_replaced_leaves_one_whole(tmp_path):
    journal, page = Journal(tmp_path), Page("boot", Roots(), Workload(Attempt(1, 1), (), ()))
    journal.write(page)
    (tmp_path / "1.1/page.draft").write_text('{"boot_id": "cut sh')
    assert list(journal.pages()) == [page]

    journal.write(page)
    (tmp_path / "1.1/page.json").rename(tmp_path / "1.1/page.next")
    assert list(journal.pages()) == [page]
    assert journal.has_page(Attempt(1, 1))


@pytest.mark.parametrize("cgroup", ["/cgroup/plain", "/cgroup/not UTF-8 \udcff"])
def test_a_page_is_read_back_with_its_cgroups(tmp_path, cgroup):
    page = Page("boot", Roots(tree=Path(cgroup)), Workload(Attempt(1, 1), (), ()))
    Journal(tmp_path).write(page)

    assert list(Journal(tmp_path).pages()) == [page]


def test_a_page_of_a_newer_format_is_refused_and_kept(tmp_path):
    Journal(tmp_path).write(Page("boot", Roots(), Workload(Attempt(1, 1), (), ()), format=2))

    with pytest.raises(Unavailable, match="written by a newer Sublet"):
        list(Journal(tmp_path).pages())
    assert (tmp_path / "1.1/page.json").exists()
