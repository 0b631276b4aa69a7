from contextlib import ExitStack

import pytest

from tests.server.fleet import Fleet
from tests.server.site import Site


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    yield site
    site.store.close()


@pytest.fixture
def make_fleet(tmp_path):
    with ExitStack() as stores:

        def make(**settings):
            fleet = Fleet(tmp_path, **settings)
            stores.callback(fleet.store.close)
            return fleet

        yield make


@pytest.fixture
def fleet(make_fleet):
    return make_fleet()
