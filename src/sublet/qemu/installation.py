"""What a host must have installed to run virtual machines."""

import os
import shutil
from importlib.util import find_spec

from sublet.stack.errands import output_of

EMULATOR, IMAGE_TOOL = "qemu-system-x86_64", "qemu-img"


def program(name: str) -> str:
    """From the agent's own path, and never a lease's."""
    found = shutil.which(name)
    return os.path.abspath(found) if found else name


def what_to_install() -> str | None:
    """None if nothing is missing."""
    wanted = []
    if not (shutil.which(EMULATOR) and shutil.which(IMAGE_TOOL)):
        wanted.append("QEMU (on Debian, `apt-get install qemu-system-x86 qemu-utils`)")
    if not (find_spec("pycdlib") and find_spec("qemu") and find_spec("qemu.qmp")):
        wanted.append("the vm extra (`pip install 'sublet[vm]'`)")
    return " and ".join(wanted) or None


async def has_machine(name: str) -> bool:
    return name in (await output_of([program(EMULATOR), "-machine", "help"])).split()
