"""Real scripts, under the engine as a library."""

from pathlib import Path

import pytest

from sublet.library import Provisioner, StackFailed
from tests.system.steps import script

pytestmark = pytest.mark.anyio


@pytest.fixture
async def stack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with Provisioner("stack.db") as stack:
        yield stack
        await stack.down(force=True)


def log():
    return Path("log").read_text().splitlines()


async def test_a_script_that_was_rolled_back_really_runs_the_next_time(stack):
    steps = {"a": script("a", up="test -e mended || { touch mended; exit 1; }")}
    with pytest.raises(StackFailed):
        await stack.up(steps)

    await stack.up(steps)

    assert log() == ["up a", "down a", "up a"]


async def test_a_script_that_was_removed_really_runs_when_it_is_added_again(stack):
    for names in ("ab", "a", "ab"):
        await stack.up({name: script(name, *names[:index]) for index, name in enumerate(names)})

    assert log() == ["up a", "up b", "down b", "up b"]
    assert str(stack) == "up: a, b"


@pytest.mark.parametrize(
    ("then", "keys"),
    [
        ("exit 1", {}),
        ("sleep 60", {"timeout": "1s"}),
        ("true", {"timeout": "1s", "ready": {"file": "never"}}),
    ],
    ids=["fails", "hangs", "is never ready"],
)
async def test_each_teardown_gets_what_its_attempt_had_yielded(stack, then, keys):
    up = f'echo path=made$SUBLET_ATTEMPT >>"$SUBLET_OUTPUT"; {then}'
    step = script("a", up=up, down="echo $SUBLET_A_PATH >>log", yields={"path": "str"}, retries=1, **keys)

    with pytest.raises(StackFailed):
        await stack.up({"a": step})

    assert log() == ["up a", "down a", "made1", "up a", "down a", "made2"]


async def test_a_teardown_is_not_run_with_a_gap_where_its_own_value_should_be(stack):
    down = ["sh", "-c", 'echo remove "$0" >>log', "${a.path}/cache"]

    with pytest.raises(StackFailed, match="exited with code 1"):
        await stack.up({"a": script("a", up="exit 1", yields={"path": "str"}) | {"down": down}})

    assert log() == ["up a"]
