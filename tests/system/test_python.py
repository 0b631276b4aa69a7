"""The Python client, through a real server."""

import io
import os
import signal
import subprocess
import sys
from contextlib import closing, redirect_stdout
from datetime import UTC, datetime, timedelta, timezone

import pytest

import sublet
from sublet.cli import leasing
from sublet.cli.guests import Guest
from sublet.client import Client, keys
from sublet.scripting import keywords
from tests.pools import Pool, is_alive, until

HOUR = timedelta(hours=1)


@pytest.fixture(scope="module")
def site():
    with closing(Pool()) as made:
        made.ensure_server()
        yield made


@pytest.fixture
def pool(site, monkeypatch):
    for name in [each for each in os.environ if each.startswith("SUBLET_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("SUBLET_HOME", str(site.home.folder))
    monkeypatch.chdir(site.cwd)
    yield (connected := sublet.connect())
    for lease in connected.ls():
        lease.cancel()
        lease.wait()


@pytest.fixture
def cpus(pool):
    return pool.hosts()[0].cpus


def python(site, code):
    return subprocess.Popen(
        [sys.executable, "-c", f"import sublet\n{code}"],
        env=site.environment,
        cwd=site.cwd,
        stderr=subprocess.PIPE,
        text=True,
    )


def test_commands_run_on_the_cores_of_a_lease_which_is_then_freed(pool):
    with pool.lease(cpus=1, dedicated=True, mem=64 << 20, time="1h") as lease:
        assert (lease.state, lease.json["shape"]["memory_bytes"]) == ("running", 64 << 20)
        said = lease.run("echo $SUBLET_CPUS; echo é >&2; exit 3", capture_output=True, text=True)
        assert (said.returncode, said.stdout, said.stderr) == (3, f"{lease.parts[0].cpus}\n", "é\n")
        data = bytes(range(256)) * 5000
        assert lease.exec(["cat"], input=data, capture_output=True, check=True).stdout == data
        with pytest.raises(subprocess.CalledProcessError) as failure:
            lease.run(["false"], check=True)
        assert failure.value.returncode == 1

    assert (lease.wait(), pool.ls()) == (130, [])
    with pytest.raises(sublet.WrongState):
        lease.run(["true"])


def test_output_goes_to_the_scripts_own_unless_it_is_captured_and_arguments_stay_text(pool, site, capfd):
    odd = "=$(touch x) <b>\x1b[2J\n"

    assert pool.run(["printf", "%s", odd], name=odd.strip()[:12]).stdout is None
    with redirect_stdout(io.StringIO()) as notebook:
        pool.run('echo "$ONLY $HOME $PWD"', env={"ONLY": "é", "HOME": "h"}, chdir=site.home.folder)

    assert (capfd.readouterr().out, notebook.getvalue()) == (odd, f"é h {site.home.folder}\n")


def test_a_time_limit_is_code_124_with_its_reason(pool):
    with pytest.raises(subprocess.CalledProcessError) as failure:
        pool.run(["sleep", "600"], time=timedelta(milliseconds=200), check=True)

    assert failure.value.returncode == 124
    assert pool.ls(all=True)[-1].reason in failure.value.__notes__[0]


def test_an_exception_frees_the_lease_and_passes_on(pool):
    with pytest.raises(ZeroDivisionError), pool.lease(time=HOUR) as lease:
        raise ZeroDivisionError

    assert (lease.wait(), lease.state) == (130, "cancelled")


def test_ctrl_c_frees_a_lease_that_still_waits(pool, site, cpus):
    with pool.lease(cpus=cpus, dedicated=True, time="1h") as holder:
        with python(site, "with sublet.connect().lease(time='1h'): pass") as script:
            waiting = until(lambda: pool.ls()[1:])[0]
            assert waiting.why().blockers == (holder.id,)
            script.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in script.stderr.read()
        waiting.refresh()
        assert waiting.state == "cancelled"


def test_ctrl_c_stops_a_command_and_leaves_its_lease(pool, site):
    with pool.lease(time="1h") as lease:
        with python(
            site, f"sublet.connect().show({lease.id}).run('echo $$ > pid; exec sleep 600')"
        ) as script:
            pid = site.pid()
            script.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in script.stderr.read()
        until(lambda: not is_alive(pid))
        assert lease.run(["true"]).returncode == 0


def test_ctrl_c_before_the_servers_answer_leaves_no_lease(pool, monkeypatch):
    submit = Client.submit

    def interrupted(*arguments):
        monkeypatch.setattr(Client, "submit", submit)
        submit(*arguments)
        raise KeyboardInterrupt

    before = len(pool.ls(all=True))
    monkeypatch.setattr(Client, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pool.book(at="+1d", time="1h")

    assert [each.state for each in pool.ls(all=True)[before:]] == ["cancelled"]


def test_a_refusal_offers_slots_that_can_be_booked_and_changed(pool, cpus):
    start = datetime.now(timezone(5 * HOUR)).replace(microsecond=0) + 24 * HOUR
    first = pool.book(at=start, time=HOUR, cpus=cpus, dedicated=True)
    with pytest.raises(sublet.Refused) as refusal:
        pool.book(at=start.astimezone().replace(tzinfo=None), time="2h")
    slot = refusal.value.alternatives[0]

    assert (first.start, first.end, refusal.value.code) == (start, start + HOUR, "no_room")
    assert slot == pool.when(time="2h", after=start)[0] == (first.end, first.end + 2 * HOUR)
    second = pool.book(at=slot.start, time="2h")
    second.extend(-HOUR)
    second.extend("+30m")
    second.move(start + 3 * HOUR)
    assert (second.start, second.end) == (start + 3 * HOUR, start + 4.5 * HOUR)
    first.extend("max")
    assert first.end == second.start
    assert [each.topic for each in pool.events(lease=first.id)] == ["submitted", "changed"]


def test_a_submitted_command_has_logs_a_code_and_events(pool):
    events = pool.events(last=0, follow=True)
    lease = pool.submit("echo out; echo err >&2; exit 4", key="once")

    assert pool.submit("echo out; echo err >&2; exit 4", key="once").id == lease.id
    assert (lease.wait(), lease.exit_code, lease.logs()) == (
        4,
        4,
        sublet.Logs(stdout="out\n", stderr="err\n"),
    )
    first = next(events)
    assert (first.lease, first.topic, first.at.tzinfo) == (lease.id, "submitted", UTC)


def test_a_command_waits_out_a_pause(pool):
    with pool.lease(time="1h") as lease:
        lease.pause()
        until(lambda: pool.show(lease.id).state == "paused")
        lease.resume()
        until(lambda: pool.show(lease.id).state == "running")
        lease.pause("1s")
        assert lease.run(["true"]).returncode == 0
        with pytest.raises(sublet.SubletError, match="virtual machine"):
            lease.migrate()


def test_a_stack_is_up_inside_its_with_and_one_that_fails_is_an_error(pool, site):
    stack = site.cwd / "stack.yaml"
    stack.write_text("time: 1h\nsteps:\n  a: {type: script, up: touch made, down: rm made}")
    with pool.apply(stack) as lease:
        assert (site.cwd / "made").exists()
    lease.wait()
    assert not (site.cwd / "made").exists()

    stack.write_text("time: 1h\nsteps:\n  a: {type: script, up: exit 9}")
    with pytest.raises(sublet.WrongState, match="failed"), pool.apply(stack):
        pass
    stack.write_text("name: x\ntime: 60\nsteps: {}")
    with pytest.raises(sublet.BadInput, match="line 2"):
        pool.apply(stack)


def test_images_are_listed(pool, site):
    (site.cwd / "disk").write_bytes(b"disk")
    site.sublet("image", "add", "disk")

    assert [(each.name, each.size_bytes) for each in pool.images()] == [("disk", 4)]


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda pool: pool.lease(time=60), sublet.BadInput, "time: .* Give units"),
        (lambda pool: pool.lease(time=None), sublet.BadInput, "time must be given"),
        (lambda pool: pool.lease(time=-HOUR), sublet.BadInput, "not a duration"),
        (lambda pool: pool.lease(time="1h", cpus=0), sublet.BadInput, "cpus: .* more than zero"),
        (lambda pool: pool.lease(time="1h", cpu=2), TypeError, "Did you mean cpus"),
        (lambda pool: pool.lease(time="1h", now=True, by="+2h"), sublet.BadInput, "not both"),
        (lambda pool: pool.lease(time="1h", labels={"gpu": "none"}), sublet.SubletError, "gpu"),
        (lambda pool: pool.run([]), sublet.BadInput, "Give a command"),
        (lambda pool: pool.run(["absent-program"]), sublet.BadInput, "not on the PATH"),
        (lambda pool: pool.run(["cat"], input=7), TypeError, "str or bytes"),
        (lambda pool: pool.show(10**9), sublet.NotFound, "no lease"),
        (lambda pool: sublet.connect(os.path.abspath("absent.sock")), sublet.Unavailable, "absent.sock"),
        (
            lambda pool: sublet.connect(os.path.abspath("absent.sock"), token="a\nb"),
            sublet.BadInput,
            "not a token",
        ),
    ],
)
def test_bad_input_is_a_typed_error_that_takes_no_lease(pool, call, error, cause):
    with pytest.raises(error, match=cause):
        call(pool)

    assert pool.ls() == []


def test_every_option_of_run_and_book_is_a_key_of_stack_files_and_a_keyword():
    params = [each for each in (*leasing.run.params, *leasing.book.params) if each.name not in Guest._fields]
    options = {name[2:]: each.name for each in params for name in each.opts if name.startswith("--")}
    named = {*keywords.QueueKeywords.__annotations__, *keywords.BookKeywords.__annotations__}

    assert {name: key.field for name, key in keys.KEYS.items()} == {
        name: field for name, field in options.items() if name not in ("json", "detach", "key")
    }
    assert named | {"at", "time", "chdir"} == set(keywords._KEYS)


def test_importing_sublet_loads_nothing_else_until_a_name_is_used():
    code = "import sys; old = set(sys.modules); import sublet; print(*sys.modules.keys() - old)"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "sublet\n"
    assert [getattr(sublet, name).__name__ for name in sublet.__all__] == sublet.scripting.__all__
