"""A guest as its owner sees it, through the command line, while it moves between two hosts."""

import re
import signal
from contextlib import closing

import pytest

from tests.clusters import Cluster
from tests.guest.vms import APPEND
from tests.pools import until
from tests.screens import Screen


@pytest.fixture
def cluster():
    with closing(Cluster()) as made:
        made.add_server(name="a", host='vm_accel = "tcg"').ready()
        made.until_host("a", "up")
        yield made


def test_the_console_follows_a_guest_there_and_back_and_its_log_stays_in_order(cluster, kernel_and_initrd):
    head, (kernel, initrd) = cluster.servers[0], kernel_and_initrd
    guest = ("--kernel", kernel, "--initrd", initrd, "--append", APPEND, "--port", 22, "--ssh-key", "none")
    running = head.spawn("run", "--mem", "160M", *guest, text=True)
    until(lambda: [each for each in head.client.leases() if each["started"]])
    other = cluster.add_agent("b", host='vm_accel = "tcg"')
    assert next(line for line in running.stdout if "GUEST-READY" in line)
    shown = head.sublet("show", 1).stdout
    assert re.search(r"Guest +emulated.*\nPort 22 +127.0.0.1:\d+ on host a\n", shown)
    cluster.until_up()
    assert re.search(r"migrates +to b", head.sublet("host", "drain", "a", "--dry-run").stdout)

    other.signal(signal.SIGSTOP)
    migrating = head.spawn("migrate", 1, text=True)
    assert "is migrating to host b" in migrating.stderr.readline()
    assert re.search(r"Migration +to host b", head.sublet("show", 1).stdout)
    other.kill()
    assert "did not migrate. Host b is not answering" in migrating.stderr.read()
    assert migrating.wait(30) == 1
    other.run()
    cluster.until_up()

    with closing(Screen(head, 1)) as screen:
        screen.until_shown("GUEST-READY")
        until(lambda: not screen.is_as_usual)
        for number, host in enumerate(("a", "b", "a")):
            if number:
                assert head.sublet("migrate", 1, "--to", host).stdout == f"Lease 1 runs on host {host}.\n"
                screen.until_shown(f"has migrated to host {host}")
            screen.type(f"echo said-$(({number}))\r")
            screen.until_shown(f"said-{number}")
        head.sublet("pause", 1)
        until(lambda: head.show(1)["save"])
        assert re.search(r"Save +.* on host a", head.sublet("show", 1).stdout)
        head.sublet("resume", 1)
        screen.until_shown("has resumed")
        screen.type("echo said-$((3))\r")
        screen.until_shown("said-3")
        screen.type("\x1d")
        assert (screen.client.wait(30), screen.is_as_usual) == (0, True)

    entries = {each["detail"] for each in head.client.events(lease=1) if "was entered" in each["text"]}
    assert entries == {"At its guest's console."}
    assert head.sublet("shell", "--on-host", 1, data="echo $SUBLET_LEASE").stdout == "1\n"
    head.sublet("shell", 1, data="poweroff -f\n")
    assert (re.findall(r"said-(\d)", running.stdout.read()), running.wait(30)) == (list("0123"), 0)
    assert re.findall(r"said-(\d)", head.logs(1)) == list("0123")
    assert "is done" in head.refusal("shell", 1, code=125)["message"]
