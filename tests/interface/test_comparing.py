"""The comparison itself, on small APIs, commands and modules that are changed in each way."""

from dataclasses import make_dataclass
from types import ModuleType
from typing import Annotated, Literal, NotRequired

import click
import pytest
from fastapi import FastAPI
from pydantic import Field, create_model
from typing_extensions import TypedDict

from tests.interface.commands import of_commands
from tests.interface.facts import breaks
from tests.interface.modules import of_module
from tests.interface.routes import of_api

KINDS = Literal["now", "at"]
COUNT = Annotated[int, Field(ge=1, le=10)]


def api(asked=None, answered=None, path="/leases", status=200, limit=(int, 5)):
    """A field that is given as None is left out."""
    asked = {"kind": (KINDS, "now"), "cpus": (COUNT, 1), "tags": (list[int | str], [])} | (asked or {})
    answered = {"id": int, "kind": KINDS, "note": str | None} | (answered or {})
    request = create_model("Asked", **{name: each for name, each in asked.items() if each})
    view = TypedDict("View", {name: each for name, each in answered.items() if each})

    def submit(body: request, limit: limit[0] = limit[1]): ...

    app = FastAPI()
    app.post(path, response_model=view, status_code=status, operation_id="submit")(submit)
    return of_api(app.openapi())


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({"path": "/lets"}, "POST /leases is gone."),
        ({"status": 201}, "POST /leases > answer 200 is gone."),
        ({"limit": (int, ...)}, "POST /leases > query limit is now required."),
        ({"asked": {"cpus": None, "cores": (COUNT, 1)}}, "Request Asked > cpus is gone."),
        ({"asked": {"name": (str, ...)}}, "Request Asked > name is new, and required."),
        ({"asked": {"kind": (Literal["now"], "now")}}, 'Request Asked > kind no longer takes ="at".'),
        ({"asked": {"kind": (KINDS, "at")}}, 'Request Asked > kind has the default "at" in place of "now".'),
        ({"asked": {"tags": (list[int], [])}}, "Request Asked > tags > each item no longer takes string."),
        (
            {"asked": {"cpus": (Annotated[int, Field(ge=1, lt=10)], 1)}},
            "Request Asked > cpus now needs its integer to be at most 9.",
        ),
        (
            {"asked": {"tags": (Annotated[list[int | str], Field(min_length=1)], [])}},
            "Request Asked > tags now needs its array length to be at least 1.",
        ),
        (
            {"asked": {"tags": (list[int | Annotated[str, Field(pattern="^a")]], [])}},
            "Request Asked > tags > each item now has the rule pattern ^a.",
        ),
        ({"answered": {"note": None}}, "Answer View > note is gone."),
        ({"answered": {"id": int | None}}, "Answer View > id may now be null."),
        ({"answered": {"id": str}}, "Answer View > id may now be string."),
        ({"answered": {"id": NotRequired[int]}}, "Answer View > id may now be left out."),
    ],
)
def test_a_change_that_breaks_an_api_is_named(change, broken):
    assert broken in breaks(api(), api(**change))


@pytest.mark.parametrize(
    "change",
    [
        {"asked": {"name": (str, "")}},
        {"asked": {"more": (create_model("More", needed=(int, ...)) | None, None)}},
        {"asked": {"kind": (Literal["now", "at", "by"], "now")}},
        {"asked": {"kind": (str, "now")}},
        {"asked": {"cpus": (Annotated[int, Field(gt=0, le=11)], 1)}},
        {"asked": {"cpus": (float | None, 1)}},
        {"asked": {"cpus": (COUNT | Annotated[str, Field(max_length=3)], 1)}},
        {"answered": {"price": float}},
        {"answered": {"kind": Literal["now", "at", "by"]}},
        {"answered": {"note": str}},
    ],
)
def test_an_addition_to_an_api_breaks_nothing(change):
    assert api(**change) != api()
    assert breaks(api(), api(**change)) == []


def commands(name="book", **parameters):
    parameters = {
        "cpus": click.Option(["-c", "--cpus"], type=click.IntRange(1, 10), default=1),
        "at": click.Option(["--at"], required=True),
        "pause": click.Option(["--pause"], type=click.Choice(["freeze", "save"])),
        "wait": click.Option(["--wait"], is_flag=True),
        "words": click.Argument(["words"], nargs=-1),
    } | parameters
    command = click.Command(name, params=[each for each in parameters.values() if each])
    return of_commands(click.Group("tool", [command]))


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({"name": "reserve"}, " is gone."),
        ({"cpus": click.Option(["--cpus"], type=click.IntRange(1, 10), default=1)}, " > -c is gone."),
        (
            {"cpus": click.Option(["-c", "--cpus"], type=click.IntRange(2, 10), default=1)},
            " > --cpus now needs its integer to be at least 2.",
        ),
        ({"at": click.Option(["--at"], type=int, required=True)}, " > --at no longer takes any."),
        (
            {"pause": click.Option(["--pause"], type=click.Choice(["save"]))},
            ' > --pause no longer takes ="freeze".',
        ),
        ({"wait": click.Option(["--wait"])}, ' > --wait has the form "value" in place of "flag".'),
        ({"name_": click.Option(["--name"], required=True)}, " > --name is new, and required."),
        ({"words": click.Argument(["words"], required=False)}, " > argument 1 now has the rule only one."),
        ({"words": click.Argument(["words"], nargs=-1, required=True)}, " > argument 1 is now required."),
        ({"words": None}, " > argument 1 is gone."),
    ],
)
def test_a_change_that_breaks_a_command_is_named(change, broken):
    assert f"tool > book{broken}" in breaks(commands(), commands(**change))


@pytest.mark.parametrize(
    "change",
    [
        {"name_": click.Option(["--name"])},
        {"at": click.Option(["-a", "--at"], required=True)},
        {"at": click.Option(["--at"], multiple=True)},
        {"pause": click.Option(["--pause"], type=click.Choice(["freeze", "save", "never"]))},
        {"words": click.Argument(["renamed"], nargs=-1)},
    ],
)
def test_an_addition_to_a_command_breaks_nothing(change):
    assert breaks(commands(), commands(**change)) == []


def module(signature="at: str, time: int | str = 1, **more: Unpack[More]", more="cpus: int", **others):
    parts = {"result": "int", "form": "def", "base": "LookupError", "fields": [("cpus", int)]} | others
    made = ModuleType("tool")
    made.__all__ = ["Pool", "Missing", "Part"]
    made.Part = make_dataclass("Part", parts["fields"], namespace={"__module__": "tool"})
    source = f"""
from typing import TypedDict, Unpack
class More(TypedDict, total=False): {more}
class Missing({parts["base"]}): ...
class Pool:
    {parts["form"]} book(self, {signature}) -> {parts["result"]}: ...
"""
    exec(source, vars(made))
    return of_module(made, is_constructed=lambda _: False)


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({"signature": "start: str, time: int | str = 1"}, "Pool > book > at is gone."),
        ({"signature": "at: str, time: int | str"}, "Pool > book > time is now required."),
        ({"signature": "at: str, time: int = 1"}, "Pool > book > time no longer takes str."),
        ({"signature": "at: str, time: int = 2"}, 'Pool > book > time has the default "2" in place of "1".'),
        (
            {"signature": "at: str, *, time: int = 1"},
            "Pool > book > time has the position null in place of 2.",
        ),
        ({"signature": "at: str, *, name: str"}, "Pool > book > name is new, and required."),
        ({"more": "cores: int"}, "Pool > book > cpus is gone."),
        ({"result": "int | None"}, "Pool > book > its result may now be None."),
        ({"form": "async def"}, 'Pool > book has the form "async def" in place of "def".'),
        ({"base": "Exception"}, "Missing > is a LookupError is gone."),
        ({"fields": []}, "Part > cpus is gone."),
    ],
)
def test_a_change_that_breaks_a_script_is_named(change, broken):
    assert f"tool.{broken}" in breaks(module(), module(**change))


@pytest.mark.parametrize(
    "change",
    [
        {"signature": "at: str | None = None, time: float | str = 1, name: str = '', **more: Unpack[More]"},
        {"signature": "at: str, time: int | str = 1, *, cpus: int = 1"},
        {"more": "cpus: int; gpus: int"},
        {"base": "KeyError"},
        {"fields": [("cpus", int), ("gpus", int)]},
    ],
)
def test_an_addition_to_a_module_breaks_nothing(change):
    assert module(**change) != module()
    assert breaks(module(), module(**change)) == []


def test_only_the_outermost_of_what_is_gone_is_named():
    assert breaks(commands(), commands("reserve")) == ["tool > book is gone."]
