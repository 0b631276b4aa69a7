"""Getting one image from the server, from wherever an earlier try or an earlier agent left off."""

import hashlib
import time
from pathlib import Path

from sublet.host.cargo.files import Growing, on_disk
from sublet.model.conduits import MESSAGE_MAX_BYTES, ConduitName, Dial, Load
from sublet.model.moving import Speed, Transfer
from sublet.model.units import SECOND
from sublet.protocol.freight import NUMBER, expect, expect_number


class Tally:
    """The digest of a file so far."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.length = 0
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> str:
        return f"sha256:{self._hash.hexdigest()}"

    def add(self, data: bytes) -> None:
        self._hash.update(data)
        self.length += len(data)

    async def catch_up(self) -> None:
        """A piece at a time, so that it can be cancelled."""
        while await on_disk(self._read_on):
            pass

    def _read_on(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(self.length)
            self.add(data := file.read(4 * MESSAGE_MAX_BYTES))
        return bool(data)


class Download:
    """It is kept between tries, so that what has come need not be read again."""

    def __init__(self, partial: Path, digest: str, size_bytes: int) -> None:
        self.partial = partial
        self._digest = digest
        self._size_bytes = size_bytes
        self._file = Growing(partial)
        self._tally = Tally(partial)
        self._is_a_retry = False

    def left_bytes(self) -> int:
        self.partial.parent.mkdir(0o700, exist_ok=True)
        self.partial.touch()
        self.partial.chmod(0o600)
        if (length := self.partial.stat().st_size) < self._tally.length:
            self._tally = Tally(self.partial)
        return self._size_bytes - length

    async def finish(self, dial: Dial) -> Speed | None:
        """None if the server has nothing with that digest. The first wrong one may be this host's doing."""
        await self._tally.catch_up()
        while speed := await self._receive(dial):
            if self._tally.digest == self._digest:
                return speed
            await on_disk(self._start_afresh)
            self._is_a_retry = not self._is_a_retry
            if not self._is_a_retry:
                break
        return None

    async def _receive(self, dial: Dial) -> Speed | None:
        offset, began_s = self._tally.length, time.monotonic()
        if offset < self._size_bytes:
            async with dial(ConduitName(Load.IMAGE, self._digest)) as conduit:
                await conduit.send(NUMBER.pack(offset))
                if await expect_number(conduit) != self._size_bytes:
                    return None
                while self._tally.length < self._size_bytes:
                    await on_disk(self._append, await expect(conduit))
        return Speed(Transfer.COPY, self._tally.length - offset, int((time.monotonic() - began_s) * SECOND))

    def _append(self, data: bytes) -> None:
        self._file.write(self._tally.length, data)
        self._tally.add(data)

    def _start_afresh(self) -> None:
        self.partial.write_bytes(b"")
        self._tally = Tally(self.partial)
