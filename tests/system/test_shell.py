"""`sublet shell`, through a real terminal."""

import signal

import pytest

from tests.pools import is_alive, until
from tests.screens import Screen


@pytest.fixture
def open_shell(pool):
    screens = []

    def make(*arguments, **options):
        screens.append(Screen(pool, *arguments, **options))
        return screens[-1]

    yield make
    for screen in screens:
        screen.close()


def test_a_shell_has_a_terminal_that_follows_the_window_and_takes_ctrl_c(pool, open_shell):
    screen = open_shell("-t", "5m", shell="/no/such/shell")
    assert screen.ask("echo $SUBLET_LEASE $SHELL $(stty size)") == "1 /bin/sh 30 100"

    screen.resize(40, 132)
    until(lambda: screen.ask("stty size") == "40 132")
    assert screen.ask("sh -c 'echo busy; exec sleep 100'") == "busy"
    screen.type("\x03")
    assert screen.ask("echo $?") == "130"
    screen.type("exit 7\r")

    assert (screen.client.wait(30), screen.is_as_usual) == (7, True)


def test_ctrl_c_cancels_a_shell_that_still_waits(pool, open_shell):
    pool.book("now", "5m", "-c", pool.cpus)
    screen = open_shell("-t", "5m")
    screen.until_shown("is queued")

    screen.type("\x03")

    assert (screen.client.wait(30), pool.show(2)["state"], screen.is_as_usual) == (130, "cancelled", True)


def test_a_shell_in_a_lease_gives_the_terminal_back_in_a_pause_and_hangs_up_with_its_client(pool, open_shell):
    lease = pool.start("sleep 100")
    screen = open_shell(lease)
    shell = int(screen.ask("echo $$"))

    pool.client.pause(lease)
    screen.until_shown("is paused")
    assert screen.is_as_usual
    pool.client.resume(lease)
    screen.until_shown(f"\r\nsublet: Lease {lease} has resumed.\r\n")
    assert not screen.is_as_usual

    screen.client.terminate()
    assert (screen.client.wait(30), screen.is_as_usual) == (128 + signal.SIGTERM, True)
    until(lambda: not is_alive(shell))
    assert pool.show(lease)["state"] == "running"


def test_without_a_terminal_the_shell_reads_its_input_and_bad_options_are_refused(pool):
    script = "echo ${BASH_VERSION:+bash}; test -t 0 || exit 3"

    assert pool.sublet("shell", "-t", "1m", data=script, env={"SHELL": "bash"}, code=3).stdout == "bash\n"
    assert "-t to take a new one" in pool.sublet("shell", code=125).stderr
    assert "--cpus is for a new lease" in pool.sublet("shell", "1", "-c", "2", code=125).stderr
