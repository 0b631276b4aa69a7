"""What a host must have installed to run virtual machines."""

import os
import shutil
from importlib.util import find_spec

EMULATOR, IMAGE_TOOL = "qemu-system-x86_64", "qemu-img"


def program(name: str) -> str | None:
    """From the agent's own path, and never a lease's."""
    found = shutil.which(name)
    return found and os.path.abspath(found)


def what_to_install() -> str | None:
    """None if nothing is missing."""
    wanted = []
    if not (program(EMULATOR) and program(IMAGE_TOOL)):
        wanted.append("QEMU (on Debian, `apt-get install qemu-system-x86 qemu-utils`)")
    if not (find_spec("pycdlib") and find_spec("qemu") and find_spec("qemu.qmp")):
        wanted.append("the vm extra (`pip install 'sublet[vm]'`)")
    return " and ".join(wanted) or None
