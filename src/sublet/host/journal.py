"""The agent's own record of what it runs, so that the next agent can adopt it.

Nothing here is synced to disk. It has to outlast a crash of the agent, but a crash of the machine ends
the work too, and the controller then settles whatever the journal has lost.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sublet.host.cgroups import Roots
from sublet.host.logic.workload import Workload
from sublet.model.documents import Codec
from sublet.model.errors import Unavailable
from sublet.model.files import write_whole
from sublet.protocol.orders import Attempt

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Page:
    boot_id: str
    cgroups: Roots
    """Kept because the next agent may itself run in other cgroups."""
    workload: Workload
    fenced_cgroups: Roots | None = None
    """Inside the partition, for its parts that run there."""
    format: Literal[1] = 1

    def cgroups_of(self, part: int) -> Roots:
        if self.fenced_cgroups and part in self.workload.fenced:
            return self.fenced_cgroups
        return self.cgroups


_PAGE = Codec(Page)
_KEPT = "page.json"
_NEXT = "page.next"


class Journal:
    """A folder for each attempt, which holds its page and a folder for each of its supervisors."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def folder(self, attempt: Attempt) -> Path:
        return self._folder / str(attempt)

    def write(self, page: Page) -> None:
        folder = self.folder(page.workload.attempt)
        folder.mkdir(exist_ok=True)
        # ext4 writes a file to disk when it replaces another, which would hold up starts for milliseconds.
        write_whole(folder / _NEXT, _PAGE.dump(page), mode=0o600)
        _turn_page(folder)

    def has_page(self, attempt: Attempt) -> bool:
        return (self.folder(attempt) / _KEPT).exists()

    def holds(self, lease: int) -> bool:
        return any(self._folder.glob(f"{lease}.*"))

    def pages(self) -> Iterator[Page]:
        for folder in sorted(self._folder.iterdir()):
            try:
                if (folder / _NEXT).exists():
                    _turn_page(folder)
                json.loads(text := (folder / _KEPT).read_text())
            except (FileNotFoundError, ValueError):
                log.warning("Dropping %s, whose page was never written in full.", folder)
                shutil.rmtree(folder, ignore_errors=True)
            else:
                yield _whole_page(text, folder)

    def erase(self, attempt: Attempt) -> None:
        shutil.rmtree(self.folder(attempt), ignore_errors=True)


def _turn_page(folder: Path) -> None:
    (folder / _KEPT).unlink(missing_ok=True)
    (folder / _NEXT).rename(folder / _KEPT)


def _whole_page(text: str, folder: Path) -> Page:
    """To drop one that cannot be understood would leave its work running, with nobody to end it."""
    try:
        return _PAGE.load(text)
    except ValueError:
        raise Unavailable(
            f"{folder} was written by a newer Sublet, and its work may still run. "
            "Upgrade Sublet, or else end that work and delete the folder."
        ) from None
