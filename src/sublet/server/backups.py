"""A pool to a file and back. The file is a SQLite store with a seal, whichever database it came from."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir
from typing import NamedTuple

from sublet.model.errors import BadInput, SubletError
from sublet.model.files import sync
from sublet.net.callers import own_account
from sublet.protocol.home import Home
from sublet.server.home_store import store_of
from sublet.server.settings import read_settings
from sublet.store.copying import Contents, copy_as_it_is, no_pool_in, replace_pool
from sublet.store.location import database_at, file_of
from sublet.store.seal import is_sealed, seal, unseal
from sublet.store.sqlite import Sqlite
from sublet.store.store import Store
from sublet.store.upgrades import upgrade


class Carried(NamedTuple):
    """What a backup or a restore has copied, and from or to which database."""

    database: str
    """Without its password."""
    contents: Contents


def back_up(home: Home, url: str | None, file: Path) -> Carried:
    """The file is written whole, or an older one is left as it was."""
    location = _location(home, url)
    with _as_sentence(f"back up to {file}"), closing(database_at(location)) as source:
        # Opening a SQLite file would make it.
        if (stored := file_of(location)) and not stored.exists():
            raise no_pool_in(source)
        target = Path(os.path.realpath(file))
        _require_folder(target.parent, file)
        if target.exists() and not _is_replaceable(target):
            raise BadInput(f"{file} exists and is not a backup. Choose another name, or remove it first.")
        with TemporaryDirectory(prefix=".sublet-backup-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch(0o600)
            with closing(Sqlite(draft, stands_for=file)) as copy:
                contents = copy_as_it_is(source, copy)
            seal(draft)
            draft.replace(target)
        sync(target.parent)
    return Carried(str(source), contents)


def restore(home: Home, url: str | None, file: Path, *, force: bool = False) -> Carried:
    """The database is not touched until the backup has proved whole, and a copy of it has been upgraded."""
    location = _location(home, url)
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        raise BadInput(f"There is no file {file} that you can read. Give one that `sublet backup` wrote.")
    with _as_sentence(f"copy {file} to {gettempdir()}"), TemporaryDirectory(prefix="sublet-") as folder:
        unseal(file, Path(folder, "copy"))
        with closing(Sqlite(Path(folder, "copy"), stands_for=file)) as copy:
            upgrade(copy)
            if location == home.store:
                home.create()
            with closing(Store(location)) as store:
                return Carried(str(store), replace_pool(copy, store.database, own_account(), force=force))


def _location(home: Home, url: str | None) -> Path | str:
    if url is not None:
        return url
    if home.membership.exists():
        raise BadInput(f"{home.folder} is an agent's home. Run this on a server, or give --database.")
    return store_of(home, read_settings(home.settings).server.database)


def _require_folder(folder: Path, file: Path) -> None:
    """The draft is written beside the file, so it is the folder's permission that counts."""
    if os.access(folder, os.W_OK | os.X_OK):
        return
    try:
        folder.stat()
    except FileNotFoundError:
        raise SubletError(f"Cannot back up to {file}: there is no folder {folder}. Make it first.") from None
    except PermissionError:
        pass
    raise SubletError(f"Cannot back up to {file}: you may not write in {folder}. Choose another folder.")


def _is_replaceable(file: Path) -> bool:
    """A slip of the hand must not replace something else, least of all the store."""
    return file.is_file() and (is_sealed(file) or file.stat().st_size == 0)


@contextmanager
def _as_sentence(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SubletError(f"Cannot {action}: {error.strerror}.") from None
