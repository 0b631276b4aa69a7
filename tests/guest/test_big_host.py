"""A real pool on an emulated machine with two nodes, SMT and pure cgroup version 2."""

import subprocess
import sys
from pathlib import Path

import pytest

import sublet

MACHINE = """
    -machine pc -accel tcg,thread=multi -nodefaults -display none -no-reboot -serial stdio
    -cpu Nehalem -smp 8,sockets=2,cores=2,threads=2 -m 1024
    -object memory-backend-ram,id=m0,size=512M -numa node,nodeid=0,cpus=0-3,memdev=m0
    -object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,cpus=4-7,memdev=m1
"""
SOURCE = Path(sublet.__file__).parents[1]
SCRIPT = Path(__file__).with_name("on_a_big_host.py")


def shared_folders():
    """This Python and this checkout, each of which the guest mounts at the same path."""
    wanted = {Path(each).resolve() for each in ("/usr", sys.base_prefix, sys.prefix, SOURCE, SCRIPT.parent)}
    return sorted(each for each in wanted if not wanted & set(each.parents))


@pytest.mark.longest
@pytest.mark.timeout(900)
def test_cpusets_partitions_memory_binding_devices_and_hotplug(kernel_and_initrd):
    kernel, initrd = kernel_and_initrd
    command = ["qemu-system-x86_64", *MACHINE.split(), "-kernel", kernel, "-initrd", initrd]
    command += ["-append", "console=ttyS0 quiet panic=-1 cryptomgr.notests mitigations=off guest.io"]
    lines = []
    for tag, folder in enumerate(shared_folders()):
        command += [
            "-virtfs",
            f"local,path={folder},mount_tag=t{tag},security_model=none,readonly=on,multidevs=remap",
        ]
        options = "trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000"
        lines.append(f"mkdir -p '{folder}'; mount -t 9p -o {options} t{tag} '{folder}'")
    lines.append("ln -s /usr/lib64 /lib64; ln -s /usr/lib/x86_64-linux-gnu /lib/")
    lines.append(
        f"PYTHONPATH='{SOURCE}' '{sys.executable}' -u '{SCRIPT}' </dev/null; echo EXIT $?; poweroff -f"
    )

    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as guest:
        try:
            said = []
            for line in guest.stdout:
                print(line, end="")
                said.append(line.strip())
                if line.startswith("GUEST-READY"):
                    guest.stdin.write("; ".join(lines) + "\n")
                    guest.stdin.flush()
        finally:
            guest.kill()

    assert "EXIT 0" in said
    assert sum(line.startswith("PASSED") for line in said) == SCRIPT.read_text().count("\n@check\n")
