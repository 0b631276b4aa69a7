"""Each step's output log and input spool. They belong to the lease, so they span its attempts."""

import binascii
import os
from pathlib import Path

from sublet.host.supervisor import INPUT_END_SUFFIX, INPUT_SUFFIX
from sublet.model.errors import BadInput
from sublet.protocol.link import Output

# More than the longest record.
_READ_BYTES = 1 << 19
_TAIL_BYTES = 1 << 14
_COMPLAINT_MAX = 200


class Streams:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def log(self, lease: int, step: str) -> Path:
        return self._folder / str(lease) / step

    def last_lease(self) -> int:
        return max((int(each.name) for each in self._folder.glob("*") if each.name.isdigit()), default=0)

    def create_log(self, lease: int, step: str) -> None:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self.log(lease, step).parent.mkdir(exist_ok=True)
        self.log(lease, step).touch()

    def read_output(self, lease: int, step: str, offset: int) -> list[Output]:
        """Whole records from an offset on. One that a crash or a full disk cut short is passed over."""
        outputs: list[Output] = []
        try:
            with self.log(lease, step).open("rb") as log:
                log.seek(offset)
                while not outputs and (lines := log.readlines(_READ_BYTES)):
                    for line in lines:
                        offset += len(line)
                        if line.endswith(b".\n") and line.startswith((b"1", b"2")):
                            outputs += _decoded(line, offset)
                        elif not line.endswith(b"\n"):
                            return outputs
        except FileNotFoundError:
            pass
        return outputs

    def log_size(self, lease: int, step: str) -> int:
        try:
            return self.log(lease, step).stat().st_size
        except FileNotFoundError:
            return 0

    def last_complaint(self, lease: int, step: str, since: int) -> str:
        """The last line of standard error since an offset, if it is near the log's end."""
        outputs = self.read_output(lease, step, max(since, self.log_size(lease, step) - _TAIL_BYTES))
        lines = b"".join(each.data for each in outputs if each.stream == "stderr").strip().splitlines()
        return lines[-1].decode(errors="replace")[:_COMPLAINT_MAX] if lines else ""

    def write_input(self, lease: int, step: str, offset: int, data: bytes) -> None:
        self.create_log(lease, step)
        spool = os.open(self._beside(lease, step, INPUT_SUFFIX), os.O_WRONLY | os.O_CREAT, 0o600)
        with open(spool, "wb") as file:
            size = os.fstat(spool).st_size
            if offset > size:
                raise BadInput(f"The input so far ends at offset {size}, so it cannot go on at {offset}.")
            file.seek(offset)
            file.write(data)

    def close_input(self, lease: int, step: str) -> None:
        self.create_log(lease, step)
        self._beside(lease, step, INPUT_END_SUFFIX).touch()

    def discard_input(self, lease: int) -> None:
        for suffix in (INPUT_SUFFIX, INPUT_END_SUFFIX):
            for file in (self._folder / str(lease)).glob(f"*{suffix}"):
                file.unlink(missing_ok=True)

    def _beside(self, lease: int, step: str, suffix: str) -> Path:
        return self.log(lease, step + suffix)


def _decoded(record: bytes, next_offset: int) -> list[Output]:
    try:
        data = binascii.a2b_base64(record[1:-2], strict_mode=True)
    except binascii.Error:
        return []
    return [Output("stdout" if record.startswith(b"1") else "stderr", data, next_offset)]
