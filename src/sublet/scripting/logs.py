"""What a lease's steps have written, or are writing."""

from __future__ import annotations

import binascii
import codecs
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from sublet.client import Client, streams
from sublet.client.patience import Deadline
from sublet.model.errors import Unavailable
from sublet.scripting.records import Logs, Output

if TYPE_CHECKING:
    from sublet.protocol.views.leases import OutputEvent


def so_far(client: Client, lease: int, steps: Iterable[str]) -> Logs:
    pieces = list(_decoded((step, event) for step in steps for event in client.output(lease, step)))
    stdout, stderr = (
        "".join(each.text for each in pieces if each.stream == name) for name in ("stdout", "stderr")
    )
    return Logs(stdout=stdout, stderr=stderr)


def followed(client: Client, lease: int, steps: Iterable[str], deadline: Deadline) -> Iterator[Output]:
    outputs = {step: client.output(lease, step, follow=True, deadline=deadline) for step in steps}
    return _decoded(streams.together(outputs))


def _decoded(events: Iterable[tuple[str, OutputEvent]]) -> Iterator[Output]:
    """A character may be split between two events of one source."""
    decoders: defaultdict[tuple[str, str | None, str], codecs.IncrementalDecoder] = defaultdict(
        lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )
    missing: set[str] = set()
    for step, event in events:
        missing.update(event.get("missing", ()))
        if "data" in event:
            host, stream = event.get("host"), event["stream"]
            if text := decoders[step, host, stream].decode(binascii.a2b_base64(event["data"])):
                yield Output(step=step, host=host, stream=stream, text=text)
    for (name, source, kind), decoder in decoders.items():
        if text := decoder.decode(b"", final=True):
            yield Output(step=name, host=source, stream=kind, text=text)
    if missing:
        raise Unavailable(f"Some of the output is on {', '.join(sorted(missing))}, which does not answer.")
