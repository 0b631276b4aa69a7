import fcntl
import subprocess
from pathlib import Path

import pytest

from tests import needs

BUILT = Path(__file__).parents[2] / "build/guest"


@pytest.fixture(scope="session")
def kernel_and_initrd():
    """They are kept in `build/`, since making them downloads Debian's kernel."""
    needs.root()
    programs = {"qemu-system-x86_64": "qemu-system-x86", "cpio": "cpio", "depmod": "kmod", "xz": "xz-utils"}
    for program, package in programs.items():
        needs.program(program, package)
    BUILT.mkdir(parents=True, exist_ok=True)
    with (BUILT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (BUILT / "done").exists():
            subprocess.run([Path(__file__).with_name("make-guest.sh"), BUILT], check=True)
            (BUILT / "done").touch()
    return BUILT / "vmlinux", BUILT / "initrd.img"
