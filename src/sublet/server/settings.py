"""`sublet.toml`: its one schema, and reading it."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, StrictInt, ValidationError
from pydantic_core import ErrorDetails

from sublet.model.errors import BadInput, suggestion
from sublet.model.fields import Cpus, Duration, GracePeriod, Size, read_by
from sublet.model.lease import OnPreempt
from sublet.model.policy import EASY, Backfill, Policy, parse_backfill
from sublet.model.text import read_text
from sublet.model.units import (
    DAY,
    HOUR,
    SECOND,
)
from sublet.server.control.rules import Defaults, Rules
from sublet.stack.contract import Image, Site
from sublet.stack.core.declaration import NAME, Catalogue
from sublet.steps import installed_types

SETTINGS_MAX_BYTES = 1 << 20


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class PlannerTable(Table):
    backfill: Annotated[Backfill, read_by(parse_backfill), PlainSerializer(str, return_type=str)] = EASY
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


class VolumeTable(Table):
    image: Path
    read_only: bool = False


class Settings(Table):
    planner: PlannerTable = PlannerTable()
    defaults: DefaultsTable = DefaultsTable()
    host: HostTable = HostTable()
    volumes: dict[Annotated[str, Field(pattern=NAME)], VolumeTable] = {}

    @property
    def rules(self) -> Rules:
        policy = Policy(self.planner.backfill, self.planner.min_run)
        defaults = (self.defaults.as_defaults(), self.defaults.for_gpus.as_defaults())
        return Rules(policy, *defaults, Catalogue(installed_types(), self.site))

    @property
    def site(self) -> Site:
        return Site({name: Image(str(each.image), each.read_only) for name, each in self.volumes.items()})

    def in_force(self) -> dict[str, object]:
        whole = self.model_copy(
            update={"defaults": self.defaults.model_copy(update={"gpu": self.defaults.for_gpus})}
        )
        return whole.model_dump(mode="json")


def read_settings(path: Path) -> Settings:
    """The defaults, if there is no such file."""
    if not os.path.lexists(path):
        return Settings()
    text = read_text(path, SETTINGS_MAX_BYTES)
    try:
        return Settings.model_validate(tomllib.loads(text))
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
        field = table.model_fields.get(each)
        table = type(field.default) if field and isinstance(field.default, BaseModel) else VolumeTable
    return f"there is no setting {name}. {suggestion(key, table.model_fields)}"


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
