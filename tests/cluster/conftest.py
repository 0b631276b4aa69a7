from contextlib import closing

import pytest

from tests.networks import Network
from tests.postgres import Postgres


@pytest.fixture(scope="module")
def network():
    with closing(Network()) as made:
        yield made


@pytest.fixture(scope="module")
def postgres():
    with closing(Postgres()) as started:
        yield started
