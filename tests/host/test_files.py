"""What the agent reads: its logs and its journal."""

from sublet.host.journal import Journal
from sublet.host.streams import Streams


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
