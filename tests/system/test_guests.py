"""A guest on a personal server, with and without privileges. It never gets past its firmware."""

from tests import needs
from tests.pools import until


def test_a_guest_is_saved_and_restored_and_leaves_nothing(each_pool):
    needs.program("qemu-system-x86_64", "qemu-system-x86")
    needs.program("qemu-img", "qemu-utils")
    pool, agent = each_pool, each_pool.home.agent
    pool.home.settings.write_text(f'{pool.home.settings.read_text() or "[host]"}\nvm_accel = "tcg"\n')
    (pool.cwd / "blank.raw").write_bytes(bytes(1 << 20))
    options = ("--mem", "32M", "--grace", "1s", "--ssh-key", "none", "--port", "22")
    lease = pool.json("run", "-d", "--vm", "blank.raw", *options)["id"]
    before = pool.until_state(lease, "running")["steps"]["main"]["outputs"]

    pool.sublet("pause", lease)
    until(lambda: pool.show(lease)["save"] and not list(agent.glob("vms/*")))
    pool.sublet("resume", lease)
    until(lambda: not pool.show(lease)["save"])
    after = pool.until_state(lease, "running")["steps"]["main"]["outputs"]
    assert (after["ports"], after["console"] == before["console"]) == (before["ports"], False)

    pool.sublet("cancel", lease)
    assert pool.ended(lease)["state"] == "cancelled"
    until(lambda: not [*agent.glob("vms/*"), *agent.glob("saves/*")])
