"""The `volume` step: a folder or a disk image, attached once for the host and mounted for each lease.

All of its state is on disk, so it carries on after a crash::

    volumes/KEY/attached      the image's file system, or a link to the folder
    volumes/KEY/users/USER    a bind mount of that, or for a writable folder a link to it

It removes only links and empty folders, and so can never delete anything through a mount.
"""

import asyncio
import hashlib
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from sublet.model.errors import quoted, suggestion
from sublet.model.fields import Text
from sublet.model.mounts import mounts
from sublet.model.stack import Values
from sublet.stack.contract import Run, Settings, Site, StepFailed, StepType

_BUSY_TRIES = 5


class VolumeSettings(Settings):
    folder: Text | None = None
    image: Text | None = None
    at: Text | None = None
    read_only: bool = False

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.folder) == bool(self.image):
            raise ValueError("Give either folder or image.")
        return self


class Volume(StepType):
    Settings = VolumeSettings
    yields = {"path": str}

    def check_site(self, site: Site) -> None:
        image = self.settings.image
        if image and image not in site.images:
            raise ValueError(
                f"sublet.toml declares no image {quoted(image)}. {suggestion(image, site.images)}"
            )

    def can_stand_beside(self, old: Any) -> bool:
        return self.settings.at is None or self.settings.at != old.at

    async def up(self, run: Run) -> Values:
        use = _Use(self.settings, run)
        keyed = run.host.keyed
        # Signing in first keeps the last user before this one from detaching the volume.
        use.sign_in()
        if keyed.is_busy(use.key, run.identity) or not use.is_attached():
            await keyed.run(use.key, "attach", use.attach)
        await keyed.run(use.key, "mount", use.mount, sub_key=run.identity)
        return {"path": str(use.link())}

    async def down(self, run: Run) -> None:
        use = _Use(self.settings, run)
        use.unlink()
        await _until_not_busy(
            lambda: run.host.keyed.run(use.key, "unmount", use.unmount, sub_key=run.identity)
        )
        if not use.has_users():
            await _until_not_busy(lambda: run.host.keyed.run(use.key, "detach", use.detach))


async def _until_not_busy(attempt: Callable[[], Awaitable[None]]) -> None:
    """Each try waits out the backoff that the last one's failure began."""
    for _ in range(_BUSY_TRIES - 1):
        with suppress(StepFailed):
            return await attempt()
    return await attempt()


class _Use:
    """One step's use of a volume. Every method is safe to repeat."""

    def __init__(self, settings: VolumeSettings, run: Run) -> None:
        self._settings = settings
        self._run = run
        self._folder = Path(os.path.normpath(Path(run.caller.folder, settings.folder or "")))
        self._at = Path(run.caller.folder, settings.at) if settings.at else None
        self.key = settings.image or f"folder.{hashlib.sha256(bytes(self._folder)).hexdigest()[:16]}"
        self._home = Path(run.host.folder, "volumes", self.key).resolve()
        self._attached = self._home / "attached"
        self._mine = self._home / "users" / run.identity

    def sign_in(self) -> None:
        if os.geteuid() != 0 and (self._settings.image or self._settings.read_only):
            raise StepFailed("Only a server that runs as root can mount an image, or a folder read-only.")
        if not self._mine.is_symlink():
            self._mine.mkdir(parents=True, exist_ok=True)

    def has_users(self) -> bool:
        return any(self._mine.parent.glob("*"))

    def is_attached(self) -> bool:
        return _is_mounted(self._attached) if self._settings.image else self._attached.is_dir()

    async def attach(self) -> None:
        if self.is_attached():
            return
        if self._settings.image:
            image = self._run.host.site.images[self._settings.image]
            self._attached.mkdir(exist_ok=True)
            await _do(
                "mount",
                "-o",
                f"loop,nosuid,nodev,{'ro' if image.read_only else 'rw'}",
                "--",
                image.path,
                self._attached,
            )
        elif self._folder.is_dir():
            self._attached.unlink(missing_ok=True)
            self._attached.symlink_to(self._folder)
        else:
            raise StepFailed(f"There is no folder {self._folder}.")

    async def mount(self) -> None:
        if self._settings.image or self._settings.read_only:
            if not _is_mounted(self._mine):
                await _do(
                    "mount",
                    "-o",
                    "bind,ro" if self._settings.read_only else "bind",
                    "--",
                    self._attached,
                    self._mine,
                )
        elif not self._mine.is_symlink():
            self._mine.rmdir()
            self._mine.symlink_to(self._folder)

    def link(self) -> Path:
        """Where the lease finds it."""
        if self._at is None:
            return self._mine
        if not self._is_linked():
            try:
                self._at.symlink_to(self._mine)
            except OSError as error:
                raise StepFailed(f"Cannot put the volume at {self._at}: {error.strerror}.") from None
        return self._at

    def unlink(self) -> None:
        if self._at is not None and self._is_linked():
            self._at.unlink()

    def _is_linked(self) -> bool:
        return self._at is not None and self._at.is_symlink() and self._at.readlink() == self._mine

    async def unmount(self) -> None:
        await self._remove(self._mine)

    async def detach(self) -> None:
        if self.has_users():
            return
        await self._remove(self._attached)
        for folder in (self._mine.parent, self._home):
            # Another lease may have signed in meanwhile.
            with suppress(OSError):
                folder.rmdir()

    async def _remove(self, place: Path) -> None:
        if _is_mounted(place):
            await _do("umount", *(["--lazy"] if self._run.is_forced else []), "--", place)
        _remove_link_or_empty_folder(place)


def _remove_link_or_empty_folder(place: Path) -> None:
    with suppress(FileNotFoundError):
        place.unlink() if place.is_symlink() else place.rmdir()


def _is_mounted(place: Path) -> bool:
    """From the kernel's table, since a bind mount within one file system looks like any folder."""
    return any(mount.place == place for mount in mounts())


async def _do(*argv: str | Path) -> None:
    process = await asyncio.create_subprocess_exec(
        *argv, stdin=asyncio.subprocess.DEVNULL, stderr=asyncio.subprocess.PIPE
    )
    try:
        _, complaint = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise StepFailed(" ".join(complaint.decode(errors="replace").split()) or f"{argv[0]} failed.")
