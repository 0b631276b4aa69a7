"""`sublet.toml`: its one schema, and reading it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    PlainSerializer,
    StrictInt,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from sublet.host.log_lines import LogTable
from sublet.host.settings import HostTable, Tally
from sublet.model.errors import BadInput, quoted, suggestion
from sublet.model.fields import ANY_CASE, Amount, CounterName, Duration, GracePeriod, Size, Table, read_by
from sublet.model.lease import OnPreempt, parse_on_preempt
from sublet.model.loan import IdleRule, IfIdle
from sublet.model.policy import EASY, Backfill, Policy, Quota, Rates, Scope, parse_backfill
from sublet.model.text import read_text
from sublet.model.toml_file import FILE_MAX_BYTES, parse_toml
from sublet.model.units import DAY, GIB, HOUR, MIB, MINUTE, SECOND, exact_size, parse_rate
from sublet.net.addresses import Address, parse_address, parse_loopback
from sublet.planner.policies import named
from sublet.protocol.home import Home
from sublet.server.control.rules import Defaults, Rules
from sublet.server.images.urls import Url, parse_prefix
from sublet.server.notices.settings import NoticesTable
from sublet.stack.contract import Image, Site
from sublet.stack.core.declaration import NAME, Catalogue
from sublet.steps import installed_types

HOSTS_MAX = 10_000


def _policy(kind: str, name: str) -> str:
    named(kind, name.lower())
    return name.lower()


class PlannerTable(Table):
    backfill: Annotated[Backfill, read_by(parse_backfill), PlainSerializer(str, return_type=str)] = EASY
    order: Annotated[str, read_by(partial(_policy, "order"))] = "arrival"
    admission: Annotated[str, read_by(partial(_policy, "admission"))] = "all"
    host_choice: Annotated[str, read_by(partial(_policy, "host_choice"))] = "snug"
    victims: Annotated[str, read_by(partial(_policy, "victims"))] = "cheapest"
    price: Annotated[str, read_by(partial(_policy, "price"))] = "rate"
    min_run: Duration = SECOND
    half_life: Duration = 7 * DAY


_Rate = Annotated[float, Field(ge=0, le=1e9, strict=True)]
_Count = Annotated[StrictInt, Field(ge=0, le=10**9)]


class RatesTable(Table):
    cpu_hour: _Rate = 0.0
    gpu_hour: _Rate = 0.0
    gib_hour: _Rate = 0.0
    pause: _Rate = 0.0


class QuotaTable(Table):
    cpus: _Count | None = None
    memory: Size | None = None
    gpus: _Count | None = None
    leases: _Count | None = None


class QuotasTable(Table):
    user: dict[str, QuotaTable] = {}
    project: dict[str, QuotaTable] = {}

    def as_quotas(self) -> tuple[tuple[Scope, Quota], ...]:
        return tuple(
            (Scope(kind, name), Quota(each.cpus, each.memory, each.gpus, each.leases))
            for kind, tables in (("user", self.user), ("project", self.project))
            for name, each in tables.items()
        )


def _on_preempt(text: str) -> OnPreempt:
    if (chosen := parse_on_preempt(text)) is OnPreempt.SAVE:
        raise BadInput(
            "Only a virtual machine can be saved, and it is by default. Choose freeze, requeue or never."
        )
    return chosen


class LeaseDefaults(Table):
    time: Duration = HOUR
    max_time: Duration = 30 * DAY
    grace: GracePeriod = 30 * SECOND
    pause: Duration = HOUR
    on_preempt: Annotated[OnPreempt, read_by(_on_preempt), PlainSerializer(str, return_type=str)] = (
        OnPreempt.FREEZE
    )
    mem_per_cpu: Size | None = None

    def as_defaults(self) -> Defaults:
        return Defaults(self.time, self.max_time, self.grace, self.pause, self.on_preempt, self.mem_per_cpu)


class DefaultsTable(LeaseDefaults):
    gpu: LeaseDefaults = LeaseDefaults()

    @property
    def for_gpus(self) -> LeaseDefaults:
        """What `[defaults.gpu]` leaves out is as for other leases."""
        inherited = {name: getattr(self, name) for name in LeaseDefaults.model_fields}
        return LeaseDefaults().model_copy(update=inherited | _given(self.gpu))


def _given(table: Table) -> dict[str, Any]:
    return {name: getattr(table, name) for name in table.model_fields_set}


class NamedHostTable(HostTable):
    count: Annotated[StrictInt, Field(ge=1, le=HOSTS_MAX)] | None = None

    def names(self, name: str) -> list[str]:
        return [name] if self.count is None else [f"{name}{number + 1}" for number in range(self.count)]


class VolumeTable(Table):
    image: Path
    read_only: bool = False


_Address = Annotated[Address, read_by(parse_address), PlainSerializer(str, return_type=str)]
_Loopback = Annotated[Address, read_by(parse_loopback), PlainSerializer(str, return_type=str)]
_Limit = Annotated[StrictInt, Field(ge=1, le=10**9)]


class ServerTable(Table):
    shared: bool = False
    listen: _Address | None = None
    advertise: _Address | None = None
    http: _Loopback | None = None
    database: Annotated[str, PlainSerializer(lambda _: "(hidden)", return_type=str)] | None = None
    agent: bool = True

    @property
    def is_shared(self) -> bool:
        return self.shared or self.listen is not None


class PoolTable(Table):
    heartbeat: Duration = 10 * SECOND
    lost_after: Duration = 30 * SECOND
    max_skew: Duration = SECOND
    history: Duration = 365 * DAY
    idle: Duration = MINUTE
    no_show: Duration | None = None
    on_no_show: Annotated[Literal["lend", "release"], ANY_CASE] = "lend"


class PeopleTable(Table):
    registered_only: bool = False
    token_time: Duration = 30 * DAY
    max_token_time: Duration = 365 * DAY


class LimitsTable(Table):
    """For each user of a shared server."""

    requests_per_second: _Limit = 200
    requests_at_once: _Limit = 256
    live_leases: _Limit = 10_000


_Speed = Annotated[
    int, read_by(parse_rate), PlainSerializer(lambda rate: f"{exact_size(rate).removesuffix('B')}B/s")
]


class VmsTable(Table):
    """The rates hold until hosts have measured their own."""

    save_rate: _Speed = 100 * MIB
    restore_rate: _Speed = 100 * MIB
    copy_rate: _Speed = 50 * MIB
    margin: Annotated[float, Field(ge=1, le=100)] = 1.5
    save_patience: Duration = 2 * MINUTE


_Prefix = Annotated[Url, read_by(parse_prefix), PlainSerializer(str, return_type=str)]


class ImagesTable(Table):
    folder: Path = Path("images")
    per_user: Size | None = None
    max_size: Size = 256 * GIB
    allow_urls: tuple[_Prefix, ...] = ()
    fetch_time: Duration = HOUR

    def folder_in(self, home: Home) -> Path:
        """An image's content is the file there that is named by its digest, in hexadecimal."""
        return home.folder / self.folder


class Settings(Table):
    server: ServerTable = ServerTable()
    pool: PoolTable = PoolTable()
    people: PeopleTable = PeopleTable()
    limits: LimitsTable = LimitsTable()
    notices: NoticesTable = NoticesTable()
    log: LogTable = LogTable()
    planner: PlannerTable = PlannerTable()
    defaults: DefaultsTable = DefaultsTable()
    rates: RatesTable = RatesTable()
    quotas: QuotasTable = QuotasTable()
    vms: VmsTable = VmsTable()
    images: ImagesTable = ImagesTable()
    counters: dict[CounterName, Amount] = {}
    host: HostTable = HostTable()
    hosts: dict[Annotated[str, Field(pattern=r"^[\w.-]{1,63}$")], NamedHostTable] = {}
    volumes: dict[Annotated[str, Field(pattern=NAME)], VolumeTable] = {}

    def with_options(self, options: Mapping[str, object]) -> "Settings":
        return self.model_copy(update={"server": self.server.model_copy(update=options)})

    def for_host(self, name: str) -> HostTable:
        """What a host's own table leaves out is as `[host]` has it."""
        own = next((table for key, table in self.hosts.items() if name in table.names(key)), None)
        return self.host if own is None else self.merged(own)

    def merged(self, own: NamedHostTable) -> HostTable:
        return self.host.model_copy(update={key: each for key, each in _given(own).items() if key != "count"})

    @model_validator(mode="after")
    def _has_sound_hosts(self) -> Self:
        if sum(table.count or 1 for table in self.hosts.values()) > HOSTS_MAX:
            raise ValueError(f"It describes more than {HOSTS_MAX:,} hosts.")
        for name, own in self.hosts.items():
            if overlap := self.merged(own).overlap:
                raise ValueError(f"hosts.{name}, with what it takes from [host]: {overlap}")
        return self

    @property
    def constraints(self) -> Policy:
        """What holds whichever policies are chosen."""
        rates, counters = Rates(**self.rates.model_dump()), tuple(self.counters.items())
        return Policy(rates=rates, quotas=self.quotas.as_quotas(), counters=counters)

    @property
    def rules(self) -> Rules:
        chosen = self.planner
        policy = replace(
            self.constraints,
            backfill=chosen.backfill,
            min_run_ms=chosen.min_run,
            half_life_ms=chosen.half_life,
            order=chosen.order,
            admission=chosen.admission,
            host_choice=chosen.host_choice,
            victims=chosen.victims,
            price=chosen.price,
            save_bytes_per_s=self.vms.save_rate,
            restore_bytes_per_s=self.vms.restore_rate,
            copy_bytes_per_s=self.vms.copy_rate,
        )
        defaults = (self.defaults.as_defaults(), self.defaults.for_gpus.as_defaults())
        return Rules(
            policy,
            *defaults,
            self.catalogue,
            is_shared=self.server.is_shared,
            live_leases_max=self.limits.live_leases if self.server.is_shared else None,
            lost_after_ms=self.pool.lost_after,
            max_skew_ms=self.pool.max_skew,
            ending_soon_ms=self.notices.ending_soon,
            idle_ms=self.pool.idle,
            margin=self.vms.margin,
            images_max_bytes=self.images.per_user,
            save_patience_ms=self.vms.save_patience,
            no_show=IdleRule(IfIdle(self.pool.on_no_show), self.pool.no_show) if self.pool.no_show else None,
        )

    @property
    def catalogue(self) -> Catalogue:
        return Catalogue(installed_types(), self.site)

    @property
    def site(self) -> Site:
        return Site({name: Image(str(each.image), each.read_only) for name, each in self.volumes.items()})

    def in_force(self) -> dict[str, object]:
        defaults = self.defaults.model_copy(update={"gpu": self.defaults.for_gpus})
        hosts = {name: own.model_copy(update=dict(self.merged(own))) for name, own in self.hosts.items()}
        server = self.server.model_copy(update={"shared": self.server.is_shared})
        implied = {"defaults": defaults, "hosts": hosts, "server": server}
        return self.model_copy(update=implied).model_dump(mode="json")


def read_settings(path: Path) -> Settings:
    """The defaults, if there is no such file."""
    if not os.path.lexists(path):
        return Settings()
    text = read_text(path, FILE_MAX_BYTES)
    try:
        return Settings.model_validate(parse_toml(text, path), context=Tally(path))
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise BadInput(f"{path}: {first['msg'].removeprefix('Value error, ')}") from None
        raise BadInput(f"{path}{_line_of(first, text, path)}: {_complaint(first)}") from None


def _keys(error: ErrorDetails) -> list[str]:
    return [str(name) for name in error["loc"] if name != "[key]"]


def _complaint(error: ErrorDetails) -> str:
    *tables, key = _keys(error)
    name = ".".join([*tables, key])
    if error["type"] in ("int_type", "float_type") and isinstance(error["input"], str):
        return f"{name}: {quoted(error['input'])} is text. Give a number, without quotes."
    if error["type"] != "extra_forbidden":
        return f"{name}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
    table: Any = Settings
    for each in tables:
        table = table.model_fields[each].annotation if hasattr(table, "model_fields") else _innermost(table)
    return f"there is no setting {name}. {suggestion(key, table.model_fields)}"


def _innermost(collection: Any) -> Any:
    """The table that a list or a table of tables holds."""
    while inner := [each for each in get_args(collection) if get_args(each) or hasattr(each, "model_fields")]:
        collection = inner[-1]
    return collection


def _line_of(error: ErrorDetails, text: str, path: Path) -> str:
    """tomllib keeps no positions, so find the shortest beginning of the file that holds the key."""
    lines, key = text.split("\n"), _keys(error)[-1]
    for number in [number for number, line in enumerate(lines, 1) if key in line][:20]:
        try:
            found = parse_toml("\n".join(lines[:number]), path)
            for name in _keys(error):
                found = found[name]
        except (BadInput, KeyError, TypeError):
            continue
        return f", line {number}"
    return ""
