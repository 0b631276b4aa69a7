"""Kill the server just before, and just after, each durable write and each act of its host, in turn."""

import itertools
import multiprocessing
import os
import signal
from contextlib import suppress
from functools import wraps

import pytest

from sublet.client.transport import Transport
from sublet.host.journal import Journal
from sublet.host.logic.events import Record
from sublet.host.sandbox import Sandbox
from sublet.server.process import serve
from sublet.store.store import Store
from tests.pools import until, wait_for

# Forking from a process that has loaded the server makes hundreds of starts affordable.
SERVERS = multiprocessing.get_context("forkserver")
SERVERS.set_forkserver_preload([__name__])


def serve_until(home, environment, fatal_point, ready):
    os.environ.update(environment)
    points = itertools.count(1)

    def pass_point():
        if ready.is_set() and next(points) == fatal_point:
            os.kill(os.getpid(), signal.SIGKILL)

    def fragile(function):
        @wraps(function)
        def between_points(self, argument):
            if isinstance(argument, Record):
                return function(self, argument)
            pass_point()
            function(self, argument)
            return pass_point()

        return between_points

    for owner, name in ((Store, "commit"), (Journal, "write"), (Journal, "erase"), (Sandbox, "carry_out")):
        setattr(owner, name, fragile(getattr(owner, name)))
    serve(home, ready.set)


class Servers:
    """The first server dies at a chosen point. The next is started when a client finds none."""

    def __init__(self, pool, fatal_point):
        self.pool = pool
        self.has_crashed = False
        self._start(fatal_point)

    def _start(self, fatal_point):
        ready = SERVERS.Event()
        self.process = SERVERS.Process(
            target=serve_until, args=(self.pool.home, self.pool.environment, fatal_point, ready)
        )
        self.process.start()
        assert ready.wait(30)

    def replace(self, transport):
        self.process.join(30)
        assert self.process.exitcode == -signal.SIGKILL
        self.has_crashed = True
        self._start(None)
        return transport._dial()

    def stop(self):
        with suppress(Exception):
            self.pool.client.stop_server()
        self.process.join(30)
        self.has_crashed = self.has_crashed or self.process.exitcode == -signal.SIGKILL


def submit(pool, script, **request):
    command = {"argv": ["sh", "-c", script], "folder": str(pool.folder), "environment": pool.environment}
    return pool.client.submit(
        {"command": command, "shape": {"cpus": pool.client.hosts()[0]["cpus"]}} | request
    )["id"]


def a_job_is_paused_for_a_booking_and_then_cancelled(pool):
    def state(lease):
        return pool.client.lease(lease)["state"]

    job = submit(pool, f"echo job >>runs; {wait_for('thawed')}; echo resumed >>runs; sleep 600")
    until(lambda: state(job) == "running" and (pool.folder / "runs").exists())
    booking = submit(pool, "echo booking >>runs; touch thawed; exit 3", kind="now", duration_ms=60_000)
    until(lambda: state(booking) == "failed" and state(job) == "running" and "resumed" in pool.read("runs"))
    pool.client.cancel(job)
    until(lambda: state(job) == "cancelled")
    until(lambda: not pool.client.leases() and not list(pool.home.agent.glob("journal/*")))

    assert pool.client.lease(booking)["exit_code"] == 3
    assert pool.read("runs").split() == ["job", "booking", "resumed"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("confinement", ["auto", "fallback"])
def test_every_lease_settles_nothing_runs_twice_and_nothing_leaks(make_pool, monkeypatch, confinement):
    pool = make_pool(f'[host]\nconfinement = "{confinement}"')
    for fatal_point in itertools.count(1):
        servers = Servers(pool, fatal_point)
        monkeypatch.setattr(
            Transport, "_start", lambda transport, servers=servers: servers.replace(transport)
        )
        try:
            a_job_is_paused_for_a_booking_and_then_cancelled(pool)
        except AssertionError as failure:
            failure.add_note(f"The server was killed at point {fatal_point}.")
            raise
        finally:
            servers.stop()
        pool.assert_idle()
        for name in ("runs", "thawed"):
            (pool.folder / name).unlink()
        if not servers.has_crashed:
            break

    assert fatal_point > 60
    assert len(pool.json("ls", "-a")) == 2 * fatal_point
