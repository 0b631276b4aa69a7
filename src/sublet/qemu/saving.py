"""Saving a guest to disk, and loading it again.

The agent writes the memory, which QEMU sends down a pipe. So the file's page cache is not charged to the
lease, whose guest may have filled its cgroup, and the owner never holds the file open.
"""

import asyncio
import fcntl
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from itertools import accumulate
from pathlib import Path

from sublet.model.moving import Speed, Transfer
from sublet.model.units import MIB, SECOND
from sublet.qemu import disks, streams
from sublet.qemu.folders import DISK, MANIFEST, MEMORY, remove
from sublet.qemu.guest import Guest
from sublet.qemu.manifest import Manifest
from sublet.qemu.monitor import Monitor
from sublet.qemu.starting import Start
from sublet.stack.contract import Cargo, Run, StepFailed
from sublet.stack.errands import in_own_thread

_PIPE_BYTES = MIB
_WRITE_BACK_BYTES = 8 * MIB
_DEVICES_MAX_BYTES = 32 * MIB
_LOOK_UP_MS = 100


def cargo_of(run: Run) -> Cargo:
    if run.host.cargo is None:
        raise StepFailed("Only in a pool can a guest be saved or moved.")
    return run.host.cargo


def speed_since(began_s: float, transfer: Transfer, size_bytes: int) -> Speed:
    return Speed(transfer, size_bytes, round((time.monotonic() - began_s) * SECOND))


async def save(guest: Guest) -> int:
    """One that a crash kept from being reported is still good, as the guest has not run since."""
    folder, cargo, began_s = guest.folder, cargo_of(guest.run), time.monotonic()
    try:
        is_new = not folder.save.exists()
        if is_new:
            await _write_draft(guest)
            folder.draft.rename(folder.save)
        await in_own_thread(lambda: _sync(folder.save.parent))
        sizes = {each.name: each.stat().st_size for each in folder.save.iterdir()}
    except OSError as error:
        raise StepFailed(f"Its host could not write the save: {error.strerror}.") from None
    cargo.note(speed_since(began_s, Transfer.SAVE, sizes[MEMORY] if is_new else 0))
    return sum(sizes.values())


async def _write_draft(guest: Guest) -> None:
    draft, manifest = guest.folder.draft, guest.manifest
    await remove([draft])
    draft.parent.mkdir(0o700, exist_ok=True)
    draft.mkdir(0o700)
    (draft / MANIFEST).write_text(manifest.model_dump_json())
    async with streams.unless_stalled() as moved, guest.monitor() as monitor:
        await guest.start_afresh(monitor)
        await monitor("stop")
        most_bytes = manifest.memory_bytes + manifest.memory_bytes // 256 + _DEVICES_MAX_BYTES
        await _write_memory(monitor, draft / MEMORY, most_bytes, moved)
    if manifest.disk_bytes:
        await disks.duplicate(guest.folder / DISK, draft / DISK)
    await in_own_thread(lambda: _sync(*draft.iterdir(), draft))


async def _write_memory(monitor: Monitor, file: Path, most_bytes: int, moved: Callable[[int], None]) -> None:
    loop, is_over = asyncio.get_running_loop(), threading.Event()

    def count(size_bytes: int) -> None:
        if not is_over.is_set():
            moved(size_bytes)

    with ExitStack() as held:
        target = held.enter_context(FileIO(file, "x"))
        source, sink = map(held.enter_context, _pipe())
        await streams.send_memory(monitor, sink.fileno(), is_live=False)
        sink.close()
        files = held.pop_all()

    def copy() -> None:
        with files:
            for size_bytes in _written_back(_spliced(source, target, is_over), target, most_bytes):
                loop.call_soon_threadsafe(count, size_bytes)

    try:
        await in_own_thread(copy)
    finally:
        is_over.set()
    await streams.until_memory_is(monitor, "completed")


def _pipe() -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return FileIO(reading), FileIO(writing, "w")


def _spliced(source: FileIO, file: FileIO, is_over: threading.Event) -> Iterator[int]:
    """Through a second pipe, since a pipe is locked while it is written to a file, and QEMU would wait."""
    waiting = select.poll()
    waiting.register(source, select.POLLIN)
    reading, writing = _pipe()
    with reading, writing:
        while not is_over.is_set():
            if not waiting.poll(_LOOK_UP_MS):
                continue
            left_bytes = size_bytes = os.splice(source.fileno(), writing.fileno(), _PIPE_BYTES)
            if not size_bytes:
                return
            while left_bytes:
                left_bytes -= os.splice(reading.fileno(), file.fileno(), left_bytes)
            yield size_bytes


def _written_back(pieces: Iterator[int], file: FileIO, most_bytes: int) -> Iterator[int]:
    """Sets the disk to work as the file grows, which leaves little for the sync at the end."""
    begun_bytes = 0
    for size_bytes in accumulate(pieces):
        if size_bytes > most_bytes:
            raise StepFailed("QEMU wrote more than its guest's memory.")
        if (new_bytes := size_bytes - begun_bytes) >= _WRITE_BACK_BYTES:
            os.posix_fadvise(file.fileno(), begun_bytes, new_bytes, os.POSIX_FADV_DONTNEED)
            begun_bytes = size_bytes
            yield new_bytes


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


async def restore(start: Start, name: str) -> None:
    """The guest shares its disk with the save, which stays as it is until the guest runs."""
    cargo = cargo_of(start.guest.run)
    await start.gather()
    folder, began_s = Path(await cargo.save(name)), time.monotonic()
    try:
        manifest = Manifest.read((folder / MANIFEST).read_bytes())
        with (folder / MEMORY).open("rb") as memory:
            size_bytes = os.fstat(memory.fileno()).st_size
            async with start.taking_in(manifest, folder / DISK) as monitor:
                await streams.receive_memory(monitor, memory.fileno())
                await streams.until_memory_is(monitor, "completed")
    except OSError as error:
        raise StepFailed(f"Its host could not load the save: {error.strerror} ({error.filename}).") from None
    cargo.note(speed_since(began_s, Transfer.RESTORE, size_bytes))
