"""Stack files, the examples, and step types from other packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pools import AS_NOBODY, NOBODY
from tests.system.steps import script, states

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "time: 1h\ncpu: 2\nsteps: {a: {type: script, up: x}}",
            "line 2: There is no key 'cpu'. Did you mean cpus?",
        ),
        ("time: 2:00\nsteps: {a: {type: script, up: x}}", "line 1: time: '2:00' is not a duration"),
        (
            "time: 1h\nsteps:\n  a:\n    type: script\n    up: x\n    needs: [a]",
            "line 6: The steps form a cycle: a needs a.",
        ),
        (
            "time: 1h\nsteps:\n  a: {type: script, up: x,\n      cpus: 2}",
            "line 4: Step a: it takes 2 CPUs, and its lease has 1.",
        ),
        ("steps: {a: {type: script, up: x}}", "needs a time"),
        ("time: 1h", "needs `steps`"),
    ],
    ids=range(6),
)
def test_a_bad_file_takes_no_lease(pool, text, cause):
    (pool.folder / "bad.yaml").write_text(text)

    assert cause in pool.refusal("apply", "bad.yaml", code=2)["message"]
    assert pool.json("ls", "-a") == []


def test_a_dry_run_takes_no_lease_and_meets_the_same_refusals(pool):
    steps, term = (
        {"b": script("b", "a"), "a": script("a")},
        {"at": "2090-01-01 12:00", "time": "1h", "cpus": pool.cpus},
    )
    assert [move["step"] for move in pool.apply(steps, "--dry-run", **term)] == ["a", "b"]

    assert pool.apply(steps, **term)["id"] == 1

    assert pool.apply(steps, "--dry-run", code=1, **term)["error"]["code"] == "no_room"


def test_another_package_adds_a_step_type_by_entry_point(pool):
    plugin = pool.folder / "plugin"
    (plugin / "greeter-1.dist-info").mkdir(parents=True)
    (plugin / "greeter-1.dist-info/METADATA").write_text("Name: greeter\nVersion: 1\n")
    (plugin / "greeter-1.dist-info/entry_points.txt").write_text(
        "[sublet.steps]\ngreet = greeter:Greet\nbroken = greeter:Absent\n"
    )
    (plugin / "greeter.py").write_text(
        "from sublet.library import StepType\n"
        "class Greet(StepType):\n"
        "    yields = {'word': str}\n"
        "    def up(self, run): return {'word': 'hello'}\n"
    )
    pool.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(plugin), os.getenv("PYTHONPATH")]))

    lease = pool.apply(
        {
            "a": {"type": "greet"},
            "b": {"type": "command", "needs": "a", "run": ["echo", "${a.word}"], "main": True},
        },
        "--wait",
    )

    assert pool.logs(lease["id"]) == "hello\n"


def test_the_postgresql_example_loads_a_real_database_and_leaves_nothing(make_pool):
    programs = sorted(Path("/usr/lib/postgresql").glob("*/bin"))
    path = os.pathsep.join([*map(str, programs[-1:]), os.environ["PATH"]])
    if not all(shutil.which(name, path=path) for name in ("initdb", "pgbench")):
        pytest.skip("needs PostgreSQL: sudo apt-get install postgresql")
    pool = make_pool(prefix=AS_NOBODY, owner=NOBODY) if os.geteuid() == 0 else make_pool()
    pool.environment |= {"PATH": path, "LC_ALL": "C"}

    lease = pool.json("apply", EXAMPLES / "postgres/stack.yaml", "--wait")

    assert "actually processed: 200/200" in pool.sublet("logs", lease["id"], "--step", "bench").stdout
    assert "database system is shut down" in pool.sublet("logs", lease["id"], "--step", "db").stderr
    assert (lease["state"], set(states(lease).values())) == ("done", {"down"})
    assert not Path(lease["steps"]["folder"]["outputs"]["path"]).exists()
    pool.assert_idle()


def test_the_library_example_runs_without_a_server(pool):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "library.py"],
        cwd=pool.folder,
        env=pool.environment,
        capture_output=True,
        text=True,
    )

    assert (done.stdout, done.stderr) == ("up: note, copy\n", "")
    assert ((pool.folder / "copy").read_text(), (pool.folder / "note").exists()) == ("hello\n", False)
    assert pool.processes() == []
