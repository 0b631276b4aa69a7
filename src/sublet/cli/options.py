"""The options that commands share, and what a request says about its caller."""

import os
import re
import resource
from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar

import click

from sublet.cli import candidates, output
from sublet.client import Client
from sublet.model.clock import now_ms
from sublet.model.errors import BadInput, NotFound, quoted, suggestion
from sublet.model.times import parse_time
from sublet.model.units import parse_duration, parse_size

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """An option that one of the model's parsers reads."""

    def __init__(
        self, name: str, parse: Callable[[str], Any], offer: candidates.Completer | None = None
    ) -> None:
        self.name = name
        self.parse = parse
        self._offer = offer

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return self._offer(ctx, param, incomplete) if self._offer else []

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self.parse(value) if isinstance(value, str) else value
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


def _name(text: str) -> str:
    if not re.fullmatch(r"\w[\w.@$-]{0,63}", text, re.ASCII):
        raise BadInput(f"{quoted(text)} is not the name of a host or an account, such as gpu1 or lab1.")
    return text


NAME = Parsed("name", _name)
HOST = Parsed("name", _name, candidates.hosts)
NUMBER = Parsed("number", _whole_number)
LEASE = Parsed("number", _whole_number, candidates.leases)
COUNT = Parsed("count", _more_than_zero(_whole_number))
DURATION = Parsed("duration", _more_than_zero(parse_duration))
TIME = Parsed("time", lambda text: str(parse_time(text, now_ms())))
SIZE = Parsed("size", _more_than_zero(parse_size))

lease_argument = click.argument("lease", metavar="ID", type=LEASE)
key_option = click.option(
    "--key", help="An idempotency key: repeating the command with it changes nothing more."
)


def together(*decorators: Callable[[Any], Any]) -> Callable[[_Function], _Function]:
    return lambda function: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


chdir_option = click.option("--chdir", metavar="FOLDER", help="Run there instead of in this folder.")


def caller_request(chdir: str | None) -> dict[str, object]:
    """This process's folder, environment and limits."""
    try:
        folder = os.path.abspath(chdir or os.getcwd())
    except FileNotFoundError:
        raise BadInput("The current folder no longer exists. Change to another, or give --chdir.") from None
    if not os.path.isdir(folder) and not _may_be_elsewhere(chdir):
        raise BadInput(f"There is no folder {quoted(folder, 200)} to run in.", field=["chdir"])
    umask = os.umask(0o077)
    os.umask(umask)
    kinds = {getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")}
    return {
        "folder": folder,
        "is_here": not chdir,
        "environment": {name: value for name, value in os.environ.items() if name},
        "umask": umask,
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "limits": {kind: resource.getrlimit(kind)[0] for kind in sorted(kinds)},
    }


def command_request(
    argv: tuple[str, ...], chdir: str | None, *, has_input: bool = False
) -> dict[str, object]:
    """The command with its caller, unless it is known that it could not start."""
    caller = caller_request(chdir)
    try:
        _check_program(argv[0], str(caller["folder"]))
    except BadInput:
        if not _may_be_elsewhere(chdir):
            raise
    return caller | {"argv": argv, "input": has_input}


def _may_be_elsewhere(chdir: str | None) -> bool:
    """With --chdir, what this machine lacks may be on the hosts of a shared pool, whose server asks them."""
    return bool(chdir and connect().server(start=True).get("is_shared"))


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


def require_host(name: str, known: list[str]) -> None:
    if name not in known:
        raise NotFound(f"There is no host {quoted(name)}. {suggestion(name, known)}")


def connect() -> Client:
    return Client(notify=output.note)
