import os
import signal

import pytest

from tests import needs
from tests.pools import AS_NOBODY


@pytest.mark.parametrize("line", ["", "--help", "ls", "ls --help", "events --json", "show 999 --json"])
def test_a_closed_pipe_ends_a_command_quietly(pool, line):
    reader, writer = os.pipe()
    os.close(reader)
    child = pool.spawn(*line.split(), stdout=writer)
    os.close(writer)
    assert (child.communicate(timeout=60)[1], child.returncode) == (b"", 128 + signal.SIGPIPE)


def test_events_of_an_unknown_lease_or_host_are_an_error(pool):
    assert "999" in pool.refusal("events", "--lease", 999, code=2)["message"]
    assert "no host 'nowhere'" in pool.refusal("events", "-f", "--host", "nowhere", code=2)["message"]


def test_someone_who_cannot_read_the_pool_is_told_who_can_back_it_up(pool, monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("needs a second account: sudo make test")
    needs.program("setpriv", "util-linux")
    monkeypatch.setattr(pool, "prefix", AS_NOBODY)
    assert "Run this with sudo" in pool.refusal("backup", "pool.backup")["message"]
