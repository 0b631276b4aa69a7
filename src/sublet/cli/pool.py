"""Commands about the pool: hosts and config."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import click

from sublet.cli import options, output
from sublet.model.units import format_size

if TYPE_CHECKING:
    from sublet.protocol.views import HostView


@click.command()
@output.json_option
def hosts() -> None:
    """List the hosts, and how much of each is in use."""
    found = options.connect().hosts()
    headings = ("HOST", "STATE", "CPUS", "DEDICATED", "MEMORY", "GPUS", "LEASES", "LABELS")
    output.result(found, lambda: output.table(headings, [_row(host) for host in found]))


def _row(host: HostView) -> tuple[object, ...]:
    used = host["used"]
    return (
        host["name"],
        host["state"],
        f"{used['cpus']}/{host['cpus']}",
        host["dedicated_cpus"] or None,
        f"{format_size(used['memory_bytes'])}/{format_size(host['memory_bytes'])}",
        f"{used['gpus']}/{host['gpus']}",
        len(host["leases"]),
        ",".join(f"{key}={value}" for key, value in host["labels"].items()) or None,
    )


@click.command()
@output.json_option
def config() -> None:
    """Print the settings in force, in the form of sublet.toml."""
    found = options.connect().config()
    if not found["is_current"]:
        output.note(f"{found['file']} has changed. To apply it, run `sublet server stop`; workloads go on.")
    lines = [f"# {output.readable(found['file'])}", *_toml(found["settings"])]
    output.result(found["settings"], lambda: click.echo("\n".join(lines)))


def _toml(table: Mapping[str, object], path: str = "") -> Iterator[str]:
    for key, value in table.items():
        name = _key(key)
        if value is None:
            yield f"# {name} is not set"
        elif not isinstance(value, dict):
            yield f"{name} = {_literal(value)}"
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ("", f"[{path}{_key(key)}]", *_toml(value, f"{path}{_key(key)}."))


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else _literal(key)


def _literal(value: object) -> str:
    """JSON writes strings and numbers as TOML does."""
    return json.dumps(value, ensure_ascii=False)
