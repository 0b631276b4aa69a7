"""The options that commands share, and the parts of a request that they make."""

import os
import resource
from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, TypeVar

import click

from sublet.cli import output
from sublet.client import Client
from sublet.model.clock import now_ms
from sublet.model.errors import BadInput, quoted
from sublet.model.times import parse_time
from sublet.model.units import parse_duration, parse_size

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """An option that one of the model's parsers reads."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except BadInput as error:
            raise click.BadParameter(error.message, ctx, param) from error


def _more_than_zero(parse: Callable[[str], int]) -> Callable[[str], int]:
    def checked(text: str) -> int:
        if not (value := parse(text)):
            raise BadInput("It must be more than zero.")
        return value

    return checked


def _whole_number(text: str) -> int:
    if not (text.isascii() and text.strip().isdigit() and len(text) < 19):
        raise BadInput(f"{quoted(text)} is not a whole number, such as 1 or 4.")
    return int(text)


def _label(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not (key and value):
        raise BadInput(f"{quoted(text)} is not a label. Write it as KEY=VALUE.")
    return key, value


def _on_preempt(text: str) -> str:
    word = text.lower()
    if word not in ("freeze", "requeue", "never"):
        why = (
            "Only a virtual machine can be saved."
            if word == "save"
            else f"{quoted(text)} is not a way to pause."
        )
        raise BadInput(f"{why} Choose freeze, requeue or never.")
    return word


NUMBER = Parsed("number", _whole_number)
COUNT = Parsed("count", _more_than_zero(_whole_number))
DURATION = Parsed("duration", _more_than_zero(parse_duration))
TIME = Parsed("time", lambda text: str(parse_time(text, now_ms())))
ON_PREEMPT = Parsed("freeze|requeue|never", _on_preempt)

lease_argument = click.argument("lease", metavar="ID", type=NUMBER)
key_option = click.option(
    "--key", help="An idempotency key: repeating the command with it changes nothing more."
)


def _all(*decorators: Callable[[Any], Any]) -> Callable[[_Function], _Function]:
    return lambda function: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


def shape_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options of a shape, and passes them on as one `shape`."""

    @_all(
        click.option("-c", "--cpus", type=COUNT, default=1, help="Hardware threads for each part (1)."),
        click.option("--dedicated", is_flag=True, help="Whole cores that no other lease runs on."),
        click.option(
            "--mem",
            "memory_bytes",
            type=Parsed("size", _more_than_zero(parse_size)),
            help="Memory limit, as in 32G.",
        ),
        click.option("-G", "--gpus", type=NUMBER, default=0, help="GPUs for each part."),
        click.option("-N", "--parts", type=COUNT, default=1, help="Parts, each on its own host (1)."),
        click.option("--pack", is_flag=True, help="Let parts share a host."),
        click.option("--host", help="Only this host."),
        click.option(
            "--label", "labels", type=Parsed("k=v", _label), multiple=True, help="Only hosts with this."
        ),
    )
    @wraps(function)
    def with_shape(**given: Any) -> Any:
        names = ("cpus", "dedicated", "memory_bytes", "gpus", "parts", "pack", "host")
        shape = {name: given.pop(name) for name in names} | {"labels": dict(given.pop("labels"))}
        return function(shape=shape, **given)

    return with_shape


chdir_option = click.option("--chdir", metavar="FOLDER", help="Run there instead of in this folder.")
lease_options = _all(
    click.option("--name", help="A name for lists and messages."),
    click.option(
        "--grace", "grace_ms", type=Parsed("duration", parse_duration), help="Time from TERM to KILL."
    ),
    click.option("--on-preempt", type=ON_PREEMPT, help="What a booking may do to this lease (freeze)."),
    chdir_option,
    key_option,
)


def caller_request(chdir: str | None) -> dict[str, object]:
    """This process's folder, environment and limits."""
    try:
        folder = os.path.abspath(chdir or os.getcwd())
    except FileNotFoundError:
        raise BadInput("The current folder no longer exists. Change to another, or give --chdir.") from None
    if not os.path.isdir(folder):
        raise BadInput(f"There is no folder {quoted(folder, 200)} to run in.", field=["chdir"])
    umask = os.umask(0o077)
    os.umask(umask)
    kinds = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    return {
        "folder": folder,
        "environment": {name: value for name, value in os.environ.items() if name},
        "umask": umask,
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "limits": {kind: resource.getrlimit(kind)[0] for kind in sorted(kinds)},
    }


def command_request(
    argv: tuple[str, ...], chdir: str | None, *, has_input: bool = False
) -> dict[str, object]:
    """The command with its caller, once it is known that it could start."""
    caller = caller_request(chdir)
    _check_program(argv[0], str(caller["folder"]))
    return caller | {"argv": argv, "input": has_input}


def _check_program(program: str, folder: str) -> None:
    places = [""] if "/" in program else os.get_exec_path()
    files = [path for place in places if os.path.isfile(path := os.path.join(folder, place, program))]
    if any(os.access(file, os.X_OK) for file in files):
        return
    if files:
        way_out = "It is not executable: use chmod +x, or name its interpreter first."
    elif os.path.isfile(os.path.join(folder, program)):
        way_out = f"It is not on the PATH; for the file in this folder, write ./{program}."
    elif " " in program:
        way_out = "For a line of shell, write: sh -c '…'."
    else:
        way_out = "There is no such file." if "/" in program else "It is not on the PATH."
    raise BadInput(f"Cannot run the program {quoted(program, 200)}. {way_out}", code="no_program")


def connect() -> Client:
    return Client(notify=output.note)
