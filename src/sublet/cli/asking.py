"""The options that describe a lease, and the request that they make. Stack files have the same keys."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

import click

from sublet.cli import candidates
from sublet.cli.options import (
    COUNT,
    DURATION,
    LEASE,
    NUMBER,
    SIZE,
    TIME,
    Parsed,
    chdir_option,
    key_option,
    together,
)
from sublet.model.errors import BadInput, quoted
from sublet.model.units import parse_amount, parse_duration

SHAPE = (
    *("cpus", "dedicated", "dedicated_cpus", "dedicated_mask", "threads", "helpers", "require_isolation"),
    *("numa", "page_size", "memory_bytes", "gpus", "gpu_model", "counters"),
    *("parts", "also", "pack", "host", "labels"),
)

_PART_KEYS = {
    "cpus": ("cpus", COUNT),
    "mem": ("memory_bytes", SIZE),
    "gpus": ("gpus", NUMBER),
    "parts": ("parts", COUNT),
}


def _pair(noun: str, form: str, text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not (key and value):
        raise BadInput(f"{quoted(text)} is not a {noun}. Write it as {form}.")
    return key, value


def _counter(text: str) -> tuple[str, int]:
    name, amount = _pair("counter", "NAME=AMOUNT", text)
    return name, parse_amount(amount)


def _parts(text: str) -> dict[str, Any]:
    asked: dict[str, Any] = {"counters": {}}
    for item in map(str.strip, text.split(",")):
        if item == "dedicated":
            asked["dedicated"] = True
            continue
        key, value = _pair("part", "cpus=4,mem=8G,gpus=1,parts=2,dedicated", item)
        if key in _PART_KEYS:
            name, kind = _PART_KEYS[key]
            asked[name] = kind.parse(value)
        else:
            asked["counters"][key] = parse_amount(value)
    return asked


def _numa(text: str) -> int | list[tuple[int, int]]:
    if ":" not in text:
        return int(COUNT.parse(text))
    pairs = (each.partition(":") for each in text.split(","))
    return [(COUNT.parse(cpus), SIZE.parse(size)) for cpus, _, size in pairs]


def _page_size(text: str) -> int | str:
    return text.lower() if text.lower() in ("small", "large", "any") else int(SIZE.parse(text))


def _words(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def _on_preempt(text: str) -> str:
    from sublet.model.lease import parse_on_preempt

    return parse_on_preempt(text).value


def _checkpoint(text: str) -> dict[str, object]:
    name, _, wait = text.replace("@", ":").partition(":")
    if not (name and wait):
        raise BadInput(f"{quoted(text)} is not a signal and a wait. Write it as USR1:2m.")
    return {"signal": name, "wait_ms": parse_duration(wait)}


def _priority(text: str) -> int:
    return -int(NUMBER.parse(text[1:])) if text.startswith("-") else int(NUMBER.parse(text.removeprefix("+")))


def _price(text: str) -> float:
    if not (text.isascii() and text.replace(".", "", 1).isdigit() and len(text) < 19):
        raise BadInput(f"{quoted(text)} is not a price, such as 12.50.")
    return float(text)


LABEL = Parsed("k=v", lambda text: _pair("label", "KEY=VALUE", text))

host_options = together(
    click.option("--host", shell_complete=candidates.hosts, help="Only this host."),
    click.option("--label", "labels", type=LABEL, multiple=True, help="Only hosts with this."),
)


def shape_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options of a shape, and passes them on as one `shape`."""

    @together(
        click.option("-c", "--cpus", type=COUNT, default=1, help="Hardware threads for each part (1)."),
        click.option("--dedicated", is_flag=True, help="Whole cores that no other lease runs on."),
        click.option("--dedicated-cpus", type=NUMBER, help="Dedicate only this many of them."),
        click.option(
            "--dedicated-mask", metavar="LIST", help="Dedicate only these of them, counting from 0."
        ),
        click.option("--threads", type=_words("prefer", "require", "isolate"), help="How they lie on cores."),
        click.option(
            "--helper-threads",
            "helpers",
            type=_words("lease", "share", "isolate"),
            default="lease",
            help="Where Sublet's own threads for it run.",
        ),
        click.option(
            "--require-isolation", is_flag=True, help="Only where the system can be kept off its cores."
        ),
        click.option("--numa", type=Parsed("nodes", _numa), help="Over this many nodes, or as in 4:8G,2:4G."),
        click.option(
            "--page-size", type=Parsed("small|large|any|size", _page_size), default="small", help="For --mem."
        ),
        click.option("--mem", "memory_bytes", type=SIZE, help="Memory limit, as in 32G."),
        click.option("-G", "--gpus", type=NUMBER, default=0, help="GPUs for each part."),
        click.option("--gpu-model", metavar="TEXT", help="Only GPUs with this in their name, as in A100."),
        click.option(
            "--counter",
            "counters",
            type=Parsed("name=n", _counter),
            multiple=True,
            help="As in disk=50G or matlab=1.",
        ),
        click.option("-N", "--parts", type=COUNT, default=1, help="Parts, each on its own host (1)."),
        click.option(
            "--also",
            type=Parsed("parts", _parts),
            multiple=True,
            help="Other parts, as in cpus=8,mem=4G,parts=2.",
        ),
        click.option("--pack", is_flag=True, help="Let parts share a host."),
        host_options,
    )
    @wraps(function)
    def with_shape(**given: Any) -> Any:
        return function(shape=take_shape(given), **given)

    return with_shape


def take_shape(given: dict[str, Any]) -> dict[str, Any]:
    shape = {name: given.pop(name) for name in SHAPE if name in given}
    return shape | {name: dict(shape[name]) for name in ("labels", "counters") if name in shape}


start_option = partial(
    click.option, "--at", type=TIME, help="The start: 14:00, 'fri 09:00', +10m, now or RFC 3339."
)
time_option = partial(
    click.option, "-t", "--time", "duration_ms", type=DURATION, help="How long, as in 90s or 1h30m."
)
every_option = click.option("--every", metavar="RULE", help="daily, weekdays, weekly or an RFC 5545 rule.")
name_option = click.option("--name", help="A name for lists and messages.")
project_option = click.option("--project", help="Whose quota and share it counts against, besides yours.")

queue_options = together(
    click.option("--now", is_flag=True, help="Start at once, pausing queued work, or be refused."),
    click.option("--by", type=TIME, help="Be sure to finish by then, or be refused."),
    click.option("--not-before", type=TIME, help="The earliest start, with --by."),
    click.option("--in", "within", type=LEASE, metavar="ID", help="Queue inside your booking."),
    click.option("--after", type=LEASE, metavar="ID", multiple=True, help="Wait for this lease to succeed."),
    click.option("--priority", type=Parsed("number", _priority), default=0, help="Higher goes first (0)."),
    click.option("--min-run", "min_run_ms", type=DURATION, help="Start in no shorter gap than this."),
    click.option(
        "--checkpoint", type=Parsed("signal:wait", _checkpoint), help="Before a requeue, as in USR1:2m."
    ),
)
lease_options = together(
    click.option(
        "--time-min", "least_ms", type=DURATION, help="Take less than -t, down to this, if that fits."
    ),
    name_option,
    project_option,
    click.option(
        "--grace", "grace_ms", type=Parsed("duration", parse_duration), help="Time from TERM to KILL."
    ),
    click.option(
        "--on-preempt",
        type=Parsed("freeze|save|requeue|never", _on_preempt),
        help="What a booking may do to this lease (freeze; for a virtual machine, save).",
    ),
    click.option("--max-price", type=Parsed("price", _price), help="Be refused if it would cost more."),
    chdir_option,
    key_option,
)


def with_kind(asked: dict[str, Any]) -> dict[str, Any]:
    """The request, with the kind of term that its options come to."""
    given = {name for name, value in asked.items() if value not in (None, False, (), [])}
    is_now = asked.pop("now", False)
    starts = [_written(name) for name in ("at", "now", "by") if name in given]
    waits = [_written(name) for name in ("within", "after") if name in given]
    if len(starts) + bool(waits) > 1:
        first, second, *_ = starts + waits
        raise BadInput(f"Give --{first} or --{second}, and not both.", field=[second])
    for name, needed in (("not_before", "by"), ("every", "at"), ("at", "duration_ms"), ("by", "duration_ms")):
        if name in given and needed not in given:
            raise BadInput(f"--{_written(name)} needs --{_written(needed)} too.", field=[_written(name)])
    zone = {"zone": _local_zone()} if "every" in given else {}
    return asked | zone | {"kind": "now" if is_now else next(iter(starts), "queued")}


def _written(name: str) -> str:
    return {"within": "in", "duration_ms": "time"}.get(name, name.replace("_", "-"))


def _local_zone() -> str:
    """Its name if that can be found, or else the POSIX rule that ends its file."""
    name = os.environ.get("TZ", "/etc/localtime").removeprefix(":")
    if not name.startswith("/"):
        return name or "UTC"
    if known := os.path.realpath(name).partition("/zoneinfo/")[2]:
        return known.removeprefix("posix/")
    with suppress(OSError), open(name, "rb") as file:
        return file.read().rstrip(b"\n").rpartition(b"\n")[2].decode(errors="replace") or "UTC"
    return "UTC"
