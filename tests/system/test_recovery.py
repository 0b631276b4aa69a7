"""What survives `kill -9`, a stop and a reboot."""

import os
import signal
import subprocess

import psutil

from tests import needs
from tests.pools import is_alive, until, until_clock_passes, wait_for


def test_a_job_keeps_its_process_and_cores_and_new_leases_keep_off_them(each_pool):
    needs.two_cores()
    lease = each_pool.start(f"echo $$ >pid; {wait_for('go')}; echo $$", "--dedicated")
    job = each_pool.pid()
    cores = os.sched_getaffinity(job)

    each_pool.kill_server()
    each_pool.start("echo $$ >other; sleep 600")

    assert os.sched_getaffinity(job) == cores
    assert cores.isdisjoint(os.sched_getaffinity(each_pool.pid("other")))
    each_pool.touch("go")
    each_pool.sublet("wait", lease)
    assert each_pool.logs(lease) == f"{job}\n"


def test_a_job_that_ended_while_no_server_ran_has_its_true_exit_code_and_output(each_pool):
    lease = each_pool.start(f"echo $$ >pid; {wait_for('go')}; seq 100000; exit 42")
    job = each_pool.pid()

    each_pool.kill_server()
    each_pool.touch("go")
    until(lambda: not is_alive(job))

    each_pool.sublet("wait", lease, code=42)
    assert each_pool.logs(lease).split() == [str(n) for n in range(1, 100_001)]


def test_a_future_booking_starts_after_a_crash_and_pauses_adopted_work(each_pool):
    cpus = each_pool.cpus
    job = each_pool.start("sleep 600", "-c", cpus)
    booking = each_pool.book("+6s", "1m", "-c", cpus, script=f"echo once; {wait_for('go')}")["id"]

    each_pool.kill_server()

    assert each_pool.until_state(booking, "running")["steps"] == {"main": {"state": "up"}}
    assert each_pool.show(job)["state"] == "paused"
    each_pool.touch("go")
    each_pool.until_state(job, "running")
    assert each_pool.logs(booking) == "once\n"


def test_a_booking_whose_start_passed_starts_at_once_for_what_is_left_and_says_so(pool):
    booking = pool.book("+2s", "1m", script="sleep 600")
    pool.kill_server()
    until_clock_passes(booking["start"], by_ms=500)

    late = pool.until_state(booking["id"], "running")

    assert (late["start"], late["end"]) == (booking["start"], booking["end"])
    assert "late, because the server was not running" in late["reason"]


def test_a_booking_that_was_missed_altogether_fails_without_running(pool):
    booking = pool.book("+2s", "1s", script="touch ran")
    pool.kill_server()
    until_clock_passes(booking["end"])

    assert "time was over" in pool.sublet("wait", booking["id"], code=125).stderr
    assert not (pool.folder / "ran").exists()


def test_a_job_left_frozen_past_its_planned_end_still_gets_its_time(each_pool):
    lease = each_pool.start(f"{wait_for('go')}; echo finished", "-t", "3s")
    planned_end = each_pool.json("pause", lease, "--for", "1s")["end"]
    each_pool.kill_server()
    each_pool.touch("go")
    until_clock_passes(planned_end, by_ms=500)

    each_pool.sublet("wait", lease)

    assert each_pool.logs(lease) == "finished\n"


def test_a_time_limit_that_passed_meanwhile_is_enforced_on_return(pool):
    lease = pool.start("trap 'echo tidy; exit' TERM; sleep 600 & wait", "-t", "2s", "--grace", "1s")
    end = pool.show(lease)["end"]
    pool.kill_server()
    until_clock_passes(end, by_ms=1500)

    pool.sublet("wait", lease, code=124)

    assert pool.logs(lease) == "tidy\n"


def test_an_attached_client_carries_on_across_a_crash_with_each_byte_once(pool):
    client = pool.spawn("run", "--", "cat", stdin=subprocess.PIPE)
    client.stdin.write(b"before\n")
    client.stdin.flush()
    assert client.stdout.readline() == b"before\n"

    pool.kill_server()

    assert client.communicate(b"after\n", timeout=60)[0] == b"after\n"
    assert client.returncode == 0


def test_stopping_the_server_leaves_work_running_and_waiting_clients_waiting(pool):
    client = pool.spawn("run", "--", "sh", "-c", f"echo $$ >pid; {wait_for('go')}; exit 5")
    job = pool.pid()

    pool.sublet("server", "stop")

    until(lambda: b"Waiting for the server" in client.stderr.readline())
    assert pool.json("server", "status", code=1)["pid"] is None
    assert is_alive(job)
    pool.touch("go")
    pool.sublet("ls")
    assert client.wait(30) == 5


def test_a_job_outlives_its_supervisor_and_its_lost_exit_code_is_not_made_up(each_pool):
    lease = each_pool.start(f"echo $PPID >pid; {wait_for('go')}; seq 100000")

    os.kill(each_pool.pid(), signal.SIGKILL)
    each_pool.touch("go")

    assert "exit code is not known" in each_pool.sublet("wait", lease, code=125).stderr
    assert len(each_pool.logs(lease).split()) == 100_000


def test_a_booking_starts_though_its_waiting_supervisor_was_killed(each_pool):
    booking = each_pool.book("+4s", "1m", script="echo ran")["id"]
    server = psutil.Process(each_pool.client.server()["pid"])

    until(server.children)[0].kill()

    each_pool.sublet("wait", booking)
    assert each_pool.logs(booking) == "ran\n"


def test_after_a_reboot_running_work_fails_or_is_requeued_and_bookings_stand(each_pool):
    needs.two_cores()
    lost = each_pool.start("sleep 600")
    again = each_pool.start(f"echo started; echo $$ >pid; {wait_for('go')}", "--on-preempt", "requeue")
    booking = each_pool.book("+1h", "1h")
    each_pool.pid()

    each_pool.reboot()
    each_pool.touch("go")

    assert "rebooted" in each_pool.sublet("wait", lost, code=125).stderr
    each_pool.sublet("wait", again)
    assert each_pool.logs(again) == "started\nstarted\n"
    assert each_pool.show(booking["id"]) == booking


def test_settings_that_would_break_bookings_are_refused_until_the_loss_is_accepted(make_pool):
    pool = make_pool("[host]\ngpus = 2")
    kept, too_many, too_large = (
        pool.book(at, "1h", "-G", gpus) for at, gpus in (("+1h", 1), ("+1h", 1), ("+3h", 2))
    )
    pool.sublet("server", "stop")

    pool.home.settings.write_text("[host]\ngpus = 1")

    assert "would break lease 2 and lease 3" in pool.sublet("ls", code=1).stderr
    pool.spawn("server", "run", "--force")
    until(pool.home.socket.exists)
    assert pool.show(kept["id"])["state"] == "planned"
    for lease in (too_many, too_large):
        assert "no longer has room" in pool.ended(lease["id"])["reason"]
