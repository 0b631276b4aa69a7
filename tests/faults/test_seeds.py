"""The quick set of seeds, and that a seed is all it takes to repeat a run."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from sublet.store.store import Store
from tests.faults.story import digest
from tests.faults.world import World, replay

QUICK = range(12)
STORMY = 10
"""One with faults of many kinds."""


@pytest.fixture(scope="module")
def stormy():
    return World(STORMY).run()


@pytest.mark.parametrize("seed", QUICK)
def test_every_promise_is_kept_and_all_settles(seed):
    try:
        world = World(seed).run()
    except Exception as error:
        error.add_note(replay(seed))
        raise

    assert any(lease.started_ms for lease in world.store.leases.values())


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_seed_gives_the_same_run_in_another_process_with_other_hashes(stormy, hash_seed):
    told = subprocess.run(
        [sys.executable, "-m", "tests.faults", "--seed", str(STORMY)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": hash_seed},
        capture_output=True,
        text=True,
        check=True,
    ).stdout

    assert "crashes" in told
    assert f"Its digest is {digest(stormy)}." in told


def test_the_real_store_gives_back_what_the_simulated_one_does(stormy, tmp_path):
    commits = [facts[1].changes for _, name, facts in stormy.trace if name == "commit"]
    simulated = type(stormy.store)()

    with closing(Store(tmp_path / "store.db")) as real:
        for number, changes in enumerate(commits[:150]):
            real.commit(changes)
            simulated.commit(changes)
            assert number % 10 or real.snapshot() == simulated.snapshot()
