"""What runs when, and what each step is given."""

import asyncio
import threading

import pytest

from sublet.library import Conduct, Later, StackFailed, StepType
from sublet.model.errors import BadInput, WrongState
from tests.stack.probes import probe, until

pytestmark = pytest.mark.anyio

DIAMOND = {"image": probe(), "volume": probe("image"), "db": probe("image"), "app": probe("volume", "db")}


async def test_branches_come_up_side_by_side_and_all_comes_down_in_reverse(world):
    world.hold("up volume", "up db", "down db")
    async with world.open() as stack:
        rising = asyncio.create_task(stack.up(DIAMOND))
        await until(lambda: world.log == ["up image", "up volume", "up db"])
        world.let_go("up db")
        await until(lambda: stack.states()["db"] == "up")
        assert str(stack) == "waiting: app; working: volume (up); up: image, db"
        world.let_go("up volume")
        await rising
        assert world.taken()[3:] == ["up app"]

        falling = asyncio.create_task(stack.down())
        await until(lambda: stack.states()["volume"] == "down")
        assert sorted(world.log) == ["down app", "down db", "down volume"]
        world.let_go("down db")
        await falling
        assert world.log[-1] == "down image"


@pytest.mark.parametrize("limit", [1, 3])
async def test_no_more_steps_work_at_once_than_the_limit(world, limit):
    working, most = set(), 0

    class Counted(StepType):
        async def up(self, run):
            nonlocal most
            working.add(run.name)
            most = max(most, len(working))
            world.log.append(run.name)
            await asyncio.sleep(0.002)
            working.remove(run.name)

    world.types["counted"] = Counted
    async with world.open(conduct=Conduct(parallel=limit)) as stack:
        await stack.up({f"s{n}": {"type": "counted"} for n in range(10)})

    assert (most, world.log) == (limit, [f"s{n}" for n in range(10)])


async def test_pausing_goes_in_reverse_resuming_forwards_and_repeating_either_does_nothing(world):
    async with world.open() as stack:
        await stack.up({"a": probe(), "b": probe("a"), "c": probe("b")})
        world.taken()

        for change in (stack.pause, stack.pause, stack.resume, stack.resume):
            await change()

    assert world.log == ["pause c", "pause b", "pause a", "resume a", "resume b", "resume c"]


async def test_values_pass_along_the_graph_in_both_directions(world):
    seen = {}

    class Address(StepType):
        yields = {"address": str}
        down_requires = {"sessions": int}

        def up(self, run):
            return {"address": "db:1"}

        def down(self, run):
            seen["down"] = run.inputs, run.outputs

    class Port(StepType):
        yields = {"port": int}

        def up(self, run):
            return {"port": 7}

    class User(StepType):
        requires = {"address": str, "port.port": float}
        accepts = {"absent": str}
        down_yields = {"sessions": int}

        def up(self, run):
            seen["up"] = run.inputs

        def down(self, run):
            return {"sessions": 3}

    world.types |= {"address": Address, "port": Port, "user": User}
    steps = {
        "db": {"type": "address"},
        "port": {"type": "port", "needs": "db"},
        "app": {"type": "user", "needs": "port"},
    }
    async with world.open() as stack:
        await stack.up(steps)
        await stack.down()

    assert seen == {"up": {"address": "db:1", "port.port": 7}, "down": ({"sessions": 3}, {"address": "db:1"})}


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        ({"port": "7"}, "'7' for port, which must be int"),
        ({"port": True}, "must be int"),
        ({}, "did not yield port"),
        ({"port": 1, "prot": 2}, "does not declare. Did you mean port"),
        (False, "returned bool"),
    ],
)
async def test_real_values_are_checked_against_their_declaration(world, returned, cause):
    world.types["liar"] = type(
        "Liar", (StepType,), {"yields": {"port": int}, "up": lambda self, run: returned}
    )

    async with world.open() as stack:
        with pytest.raises(StackFailed, match=cause):
            await stack.up({"a": {"type": "liar"}})


async def test_steps_that_block_hold_up_no_other_however_many_they_are(world):
    gate = threading.Event()
    world.types["blocking"] = type(
        "Blocking", (StepType,), {"up": lambda self, run: None if gate.wait(30) else 0}
    )
    steps = {f"slow{n}": {"type": "blocking"} for n in range(60)} | {"a": probe(), "b": probe("a")}

    async with world.open() as stack:
        rising = asyncio.create_task(stack.up(steps))
        await world.reaches("up b")
        gate.set()
        await rising


async def test_a_signal_wakes_only_the_attempt_that_it_names_and_nothing_is_checked_meanwhile(world):
    class Waiter(StepType):
        yields = {"port": int}

        async def check(self, run):
            world.log.append(f"waits {run.attempt}")
            return await run.signal()

    world.types["waiter"] = Waiter
    async with world.open() as stack:
        rising = asyncio.create_task(stack.up({"a": {"type": "waiter", "retries": 1}}))
        await world.reaches("waits 1")
        await stack.signal("a", 1, error="no disk")
        await world.reaches("waits 2")

        with pytest.raises(WrongState, match="Attempt 1 of step a is not waiting"):
            await stack.signal("a", 1, {"port": 1})
        with pytest.raises(BadInput, match="must be int"):
            await stack.signal("a", 2, {"port": "x"})
        await stack.signal("a", 2, {"port": 2})
        await rising

        assert (stack.outputs("a"), world.log) == ({"port": 2}, ["waits 1", "waits 2"])


async def test_checks_thin_out_as_a_wait_goes_on(world):
    instants = []

    class Slow(StepType):
        async def check(self, run):
            instants.append(asyncio.get_running_loop().time())
            return instants[-1] - instants[0] > 1

    world.types["slow"] = Slow
    async with world.open() as stack:
        await stack.up({"a": {"type": "slow"}})

    assert len(instants) < 80
    assert instants[-1] - instants[-2] > 0.05


async def test_a_timeout_fires_however_long_a_delay_the_step_has_set(world):
    world.types["patient"] = type("Patient", (StepType,), {"check": lambda self, run: Later(3600)})

    async with world.open() as stack:
        with pytest.raises(StackFailed, match=r"timed out after 0\.1s"):
            await stack.up({"a": {"type": "patient", "timeout": "100ms"}})


async def test_a_step_cannot_swallow_its_timeout_and_succeed(world):
    class Stubborn(StepType):
        async def up(self, run):
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                world.log.append("tidied")

    world.types["stubborn"] = Stubborn
    async with world.open() as stack:
        with pytest.raises(StackFailed, match="timed out"):
            await stack.up({"a": {"type": "stubborn", "timeout": "50ms"}})

    assert world.log == ["tidied"]
