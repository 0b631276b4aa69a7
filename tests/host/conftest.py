import os
from contextlib import ExitStack, closing

import pytest

from tests.host.agents import Bench


@pytest.fixture
def make_bench():
    """With the umask of a real agent."""
    with ExitStack() as benches:
        benches.callback(os.umask, os.umask(0o077))
        yield lambda **settings: benches.enter_context(closing(Bench(**settings)))


@pytest.fixture
def bench(make_bench):
    return make_bench()
