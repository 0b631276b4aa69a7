"""Reading the kernel's small files, and writing our own so that a crash leaves no half of one."""

import os
from pathlib import Path


def text_of(file: Path) -> str:
    """Its text, or nothing if it cannot be read. Copies of sysfs files are often padded with NULs."""
    try:
        return file.read_text(errors="replace").partition("\0")[0].strip()
    except OSError:
        return ""


def write_whole(file: Path, text: str, *, mode: int = 0o666, is_synced: bool = False) -> None:
    """Replace a file in one step. That outlasts a crash of the machine only if it is synced."""
    draft = file.with_suffix(".draft")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "w") as stream:
        stream.write(text)
    if is_synced:
        sync(draft)
    draft.replace(file)
    if is_synced:
        sync(file.parent)


def sync(*paths: Path) -> None:
    """Wait until these files are on disk. For a folder, that is the names in it."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
