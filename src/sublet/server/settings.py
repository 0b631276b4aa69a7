"""`sublet.toml`: its one schema, and reading it."""

import difflib
import io
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, StrictInt, ValidationError
from pydantic_core import ErrorDetails

from sublet.model.cpuset import CpuSet, format_cpus, parse_cpus
from sublet.model.errors import BadInput
from sublet.model.lease import OnPreempt
from sublet.model.policy import EASY, Backfill, Policy, parse_backfill
from sublet.model.text import encoding_of
from sublet.model.units import (
    DAY,
    HOUR,
    SECOND,
    exact_size,
    format_duration,
    format_size,
    parse_duration,
    parse_size,
)
from sublet.server.control.rules import Defaults, Rules

SETTINGS_MAX_BYTES = 1 << 20

_Value = TypeVar("_Value")


def _read_by(parse: Callable[[str], _Value], *, may_be_nothing: bool = False) -> PlainValidator:
    def validate(written: object) -> _Value:
        try:
            value = parse(str(written))
        except BadInput as error:
            raise ValueError(error.message) from None
        if not (value or may_be_nothing):
            raise ValueError("It may not be zero or empty.")
        return value

    return PlainValidator(validate)


Duration = Annotated[int, _read_by(parse_duration), PlainSerializer(format_duration)]
GracePeriod = Annotated[int, _read_by(parse_duration, may_be_nothing=True), PlainSerializer(format_duration)]
Size = Annotated[int, _read_by(parse_size), PlainSerializer(exact_size)]
Cpus = Annotated[CpuSet, _read_by(parse_cpus), PlainSerializer(format_cpus)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class PlannerTable(Table):
    backfill: Annotated[Backfill, _read_by(parse_backfill), PlainSerializer(str, return_type=str)] = EASY
    order: Literal["arrival"] = "arrival"
    min_run: Duration = SECOND


class LeaseDefaults(Table):
    time: Duration = HOUR
    max_time: Duration = 30 * DAY
    grace: GracePeriod = 30 * SECOND
    pause: Duration = HOUR
    on_preempt: OnPreempt = OnPreempt.FREEZE
    mem_per_cpu: Size | None = None

    def as_defaults(self) -> Defaults:
        return Defaults(self.time, self.max_time, self.grace, self.pause, self.on_preempt, self.mem_per_cpu)


class DefaultsTable(LeaseDefaults):
    gpu: LeaseDefaults = LeaseDefaults()

    @property
    def for_gpus(self) -> LeaseDefaults:
        """What `[defaults.gpu]` leaves out is as for other leases."""
        source = {
            name: self.gpu if name in self.gpu.model_fields_set else self
            for name in LeaseDefaults.model_fields
        }
        return LeaseDefaults().model_copy(
            update={name: getattr(table, name) for name, table in source.items()}
        )


class HostTable(Table):
    cpus: Cpus | None = None
    memory: Size | None = None
    gpus: StrictInt = Field(default=0, ge=0, le=1024)
    labels: dict[str, str] = {}
    confinement: Literal["auto", "fallback"] = "auto"
    cgroup: Path | None = None


class Settings(Table):
    planner: PlannerTable = PlannerTable()
    defaults: DefaultsTable = DefaultsTable()
    host: HostTable = HostTable()

    @property
    def rules(self) -> Rules:
        policy = Policy(self.planner.backfill, self.planner.min_run)
        return Rules(policy, self.defaults.as_defaults(), self.defaults.for_gpus.as_defaults())

    def in_force(self) -> dict[str, object]:
        whole = self.model_copy(
            update={"defaults": self.defaults.model_copy(update={"gpu": self.defaults.for_gpus})}
        )
        return whole.model_dump(mode="json")


def read_settings(path: Path) -> Settings:
    """The defaults, if there is no such file."""
    try:
        with path.open("rb") as file:
            data = file.read(SETTINGS_MAX_BYTES + 1)
        if len(data) > SETTINGS_MAX_BYTES:
            raise BadInput(
                f"{path} is larger than {format_size(SETTINGS_MAX_BYTES)}, the most that it may be."
            )
        text = io.TextIOWrapper(io.BytesIO(data), encoding_of(data)).read()
        return Settings.model_validate(tomllib.loads(text))
    except FileNotFoundError:
        return Settings()
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        raise BadInput(f"{path} is nested too deeply.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(f"{path}{_line_of(first, text)}: {_complaint(first)}") from None


def _complaint(error: ErrorDetails) -> str:
    *tables, key = map(str, error["loc"])
    name = ".".join([*tables, key])
    if error["type"] != "extra_forbidden":
        return f"{name}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
    table: type[BaseModel] = Settings
    for each in tables:
        table = type(table.model_fields[each].default)
    close = difflib.get_close_matches(key.lower(), table.model_fields, n=1)
    way_out = (
        f"Did you mean {close[0]}?" if close else f"The choices here are {', '.join(table.model_fields)}."
    )
    return f"there is no setting {name}. {way_out}"


def _line_of(error: ErrorDetails, text: str) -> str:
    """tomllib keeps no positions, so find the shortest beginning of the file that holds the key."""
    lines, key = text.splitlines(), str(error["loc"][-1])
    for number in [number for number, line in enumerate(lines, 1) if key in line][:20]:
        try:
            found = tomllib.loads("\n".join(lines[:number]))
            for name in error["loc"]:
                found = found[str(name)]
        except (tomllib.TOMLDecodeError, KeyError, TypeError):
            continue
        return f", line {number}"
    return ""
