"""The options that ask for a virtual machine, and the stack that they make."""

import os
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

import click

from sublet.cli import candidates
from sublet.cli.options import COUNT, SIZE, together
from sublet.client import Client
from sublet.client.keys import IMAGE_KEYS
from sublet.model.errors import BadInput, quoted
from sublet.model.text import read_text
from sublet.model.units import KIB

_TEXT_MAX_BYTES = 64 * KIB
_KEY_TYPES = ("ssh-", "ecdsa-", "sk-")
_image_option = partial(click.option, metavar="IMAGE", shell_complete=candidates.images_or_files)


class Guest(NamedTuple):
    """As the options gave it."""

    image: str | None
    kernel: str | None
    initrd: str | None
    append: str | None
    disk: int | None
    ssh_keys: tuple[str, ...]
    user_data: Path | None
    ports: tuple[int, ...]
    network: str | None

    def stack(self, client: Client) -> dict[str, Any]:
        """It has no folder and no environment, so any host will do. Files are added last, as that is slow."""
        step = {
            "type": "vm",
            "main": True,
            "on": "all",
            "append": self.append,
            "disk": self.disk and f"{self.disk}B",
            "ssh-keys": _public_keys(self.ssh_keys),
            "user-data": self.user_data and read_text(self.user_data, _TEXT_MAX_BYTES),
            "ports": self.ports,
            "network": self.network,
        }
        step |= {key: _in_the_pool(client, given) for key in IMAGE_KEYS if (given := getattr(self, key))}
        return {"steps": {"main": {key: value for key, value in step.items() if value}}}


def guest_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options of a virtual machine, and passes them on as one `guest`, or None."""

    @together(
        _image_option("--vm", "image", help="Boot this disk: an image's name, or a file."),
        _image_option("--kernel", help="Boot this kernel directly, with or without --vm."),
        _image_option("--initrd", help="For --kernel."),
        click.option("--append", metavar="TEXT", help="The command line for --kernel."),
        click.option("--disk", type=SIZE, help="Grow the guest's disk to this."),
        click.option(
            "--ssh-key",
            "ssh_keys",
            metavar="FILE|none",
            multiple=True,
            help="For cloud-init (~/.ssh/id_*.pub).",
        ),
        click.option("--user-data", type=click.Path(path_type=Path), metavar="FILE", help="For cloud-init."),
        click.option(
            "--port", "ports", type=COUNT, metavar="PORT", multiple=True, help="Forward a guest's port."
        ),
        click.option("--network", metavar="user|none|BRIDGE", help="How the guest is connected (user)."),
    )
    @wraps(function)
    def with_guest(**given: Any) -> Any:
        guest = Guest(*(given.pop(name) for name in Guest._fields))
        return function(guest=_checked(guest, given), **given)

    return with_guest


def _checked(guest: Guest, given: dict[str, Any]) -> Guest | None:
    if "" in (guest.image, guest.kernel, guest.initrd):
        raise BadInput("--vm, --kernel and --initrd take the name of an image or a file, and not nothing.")
    if (guest.initrd or guest.append) and not guest.kernel:
        raise BadInput(f"--{'initrd' if guest.initrd else 'append'} needs --kernel too.")
    if not (guest.image or guest.kernel):
        if name := next((name for name, value in guest._asdict().items() if value), None):
            raise BadInput(f"--{name.removesuffix('s').replace('_', '-')} needs --vm or --kernel too.")
        return None
    if given.get("command"):
        raise BadInput(
            f"A virtual machine takes no command, so leave out {quoted(given['command'][0])}. "
            "Have the guest run it, as with --user-data."
        )
    if given.get("chdir"):
        raise BadInput("A virtual machine runs in no folder, so leave out --chdir.")
    return guest


def _in_the_pool(client: Client, given: str) -> str:
    from sublet.cli.images import meter
    from sublet.client import images

    is_a_source = "/" in given or os.path.isfile(given)
    return images.add(client, given, None, meter=meter)["name"] if is_a_source else given


def _public_keys(files: tuple[str, ...]) -> list[str]:
    if files:
        return [key for file in files if file != "none" for key in _keys_in(Path(file))]
    own = sorted(Path(os.path.expanduser("~/.ssh")).glob("id_*.pub"))
    return [key for file in own if not file.name.endswith("-cert.pub") for key in _keys_in(file)]


def _keys_in(file: Path) -> list[str]:
    """A private key must not leave this machine, so nothing is taken from a file that has anything else."""
    lines = map(str.strip, read_text(file, _TEXT_MAX_BYTES).split("\n"))
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys or not all(key.startswith(_KEY_TYPES) for key in keys):
        raise BadInput(f"{file} does not hold public SSH keys alone. Give --ssh-key a .pub file, or none.")
    return keys
