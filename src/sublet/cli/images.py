"""`sublet image`, and adding the images that a lease gives as files or URLs."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

import click

from sublet.cli import candidates, options, output
from sublet.client import Client
from sublet.client.image_file import ImageFile, Progress
from sublet.model.errors import BadInput, quoted
from sublet.model.images import DIGEST, IMAGE_NAME
from sublet.model.units import format_size

if TYPE_CHECKING:
    from sublet.protocol.views import ImageView

_STEM_MAX = 100


def parse_name(text: str) -> str:
    if not re.fullmatch(IMAGE_NAME, text):
        raise BadInput(
            f"{quoted(text)} is not the name of an image. Use at most 128 letters, digits and _ . + -, "
            "beginning with a letter or a digit."
        )
    return text


def parse_checksum(text: str) -> str:
    digest = f"sha256:{text.strip().lower().removeprefix('sha256:')}"
    if not re.fullmatch(DIGEST, digest):
        raise BadInput(f"{quoted(text)} is not a SHA-256 checksum, which has 64 hexadecimal digits.")
    return digest


_NAME = options.Parsed("name", parse_name)


@click.group()
@output.json_option
def image() -> None:
    """Add, list or remove the disks and kernels that the pool keeps."""


@image.command("add")
@click.argument("source", metavar="FILE|URL", shell_complete=candidates.files)
@click.option("--name", type=_NAME, help="By default, the file's.")
@click.option("--public/--private", "is_public", default=None, help="Whether others may use it (no).")
@click.option("--sha256", "digest", type=options.Parsed("hex", parse_checksum), help="Refuse other content.")
@output.json_option
def add_image(source: str, name: str | None, is_public: bool | None, digest: str | None) -> None:
    """Add a raw or qcow2 disk, a kernel or any other file.

    The server fetches a URL itself, if the site allows that one. To add an image again mends it, and can
    change who may use it.

    \b
      sublet image add debian-13.qcow2 --name debian --public
      sublet image add https://mirror.example/disk.qcow2
    """
    added = add(options.connect(), source, name or _stem(source), digest, is_public=is_public)
    output.result(added, lambda: output.say(f"Image {added['name']} is in the pool: {_summary(added)}."))


@image.command("ls")
@output.json_option
def list_images() -> None:
    """List your images and the public ones. An admin sees them all.

    \b
      sublet image ls
    """
    found = options.connect().images()
    headings = ("NAME", "OWNER", "FOR", "FORMAT", "SIZE", "DISK", "SHA-256", "STATE", "ADDED")
    output.result(found, lambda: output.table(headings, [_row(each) for each in found]))


@image.command("rm")
@click.argument("name", type=_NAME, shell_complete=candidates.images)
@output.json_option
def remove_image(name: str) -> None:
    """Remove an image that no lease needs.

    \b
      sublet image rm debian
    """
    output.result(options.connect().remove_image(name), lambda: output.say(f"Image {name} is removed."))


def is_a_url(source: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", source) is not None


def add(
    client: Client, source: str, name: str | None, digest: str | None = None, *, is_public: bool | None = None
) -> ImageView:
    """Without a name, it gets one that no other user's image and no other content would."""
    with _progress(_stem(source)) as progress:
        if is_a_url(source):
            name = name or _own_name(client, source, digest)
            return client.fetch_image(
                {"name": name, "url": source, "digest": digest, "is_public": is_public}, progress
            )
        file = ImageFile(Path(source), progress)
        if digest not in (None, file.digest):
            raise BadInput(f"The checksum of {source} is {file.digest}, not {digest}.", code="bad_checksum")
        return client.add_image(name or _own_name(client, source, file.digest), file, is_public=is_public)


def added_before(client: Client, source: str, digest: str | None) -> ImageView | None:
    digest = digest if is_a_url(source) else ImageFile(Path(source)).digest
    key, wanted = ("digest", digest) if digest else ("source", _without_query(source))
    return next((each for each in client.images() if each.get(key) == wanted), None)


def _without_query(url: str) -> str:
    return re.split("[?#]", url)[0]


def _own_name(client: Client, source: str, digest: str | None) -> str:
    user = client.server(start=True)["user"]
    own = (each["name"] for each in client.images() if (each["owner"], each["digest"]) == (user, digest))
    mark = hashlib.sha256(os.fsencode(f"{user} {digest or source}")).hexdigest()[:8]
    return next(own, f"{_stem(source)}-{mark}")


def _stem(source: str) -> str:
    path = unquote(_without_query(source)) if is_a_url(source) else source
    name = re.sub(r"[^\w.+-]+", "-", path.rstrip("/").rpartition("/")[2], flags=re.ASCII)
    return name.strip(".+-")[:_STEM_MAX] or "image"


@contextmanager
def _progress(name: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = ("{task.description}", progress.BarColumn(), progress.DownloadColumn(binary_units=True))
    console = Console(stderr=True)
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(name, total=None)
        yield lambda doing, done, total: bar.update(
            task, description=f"{doing} {name}", completed=done, total=total
        )


def _summary(found: ImageView) -> str:
    disk = f", for a disk of {format_size(found['disk_bytes'])}" if found["format"] != "raw" else ""
    users = "for everyone" if found["is_public"] else "for you alone"
    return f"{format_size(found['size_bytes'])} of {found['format']}{disk}, {users}"


def _row(found: ImageView) -> tuple[object, ...]:
    return (
        found["name"],
        found["owner"],
        "everyone" if found["is_public"] else "its owner",
        found["format"],
        format_size(found["size_bytes"]),
        format_size(found["disk_bytes"]),
        found["digest"].removeprefix("sha256:")[:12],
        "corrupt" if found["is_damaged"] else "ready",
        found["added"],
    )
