import ctypes
import os
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests import needs
from tests.host.agents import Bench

CLONE_FS, CLONE_NEWNS = 0x200, 0x20000


@pytest.fixture
def own_mounts():
    """For this thread, and for the threads and processes that it starts."""
    needs.root()
    needs.program("mount", "mount")
    libc, here = ctypes.CDLL(None), os.getcwd()
    with open("/proc/thread-self/ns/mnt") as outside:
        assert libc.unshare(CLONE_NEWNS) == 0
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        yield
        assert (libc.unshare(CLONE_FS), libc.setns(outside.fileno(), CLONE_NEWNS)) == (0, 0)
    os.chdir(here)


@pytest.fixture
def make_bench():
    """With the umask of a real agent."""
    with ExitStack() as benches:
        benches.callback(os.umask, os.umask(0o077))
        yield lambda **settings: benches.enter_context(closing(Bench(**settings)))


@pytest.fixture
def bench(make_bench):
    return make_bench()
