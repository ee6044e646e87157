"""These settings say when a project's work runs: ingestion, streaming pools, windows, and other services."""

from collections.abc import Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from lakewright.config.hooks import OutsideWriters
from lakewright.config.services import SERVICES, automatic_services
from lakewright.config.table import ONE_RETENTION, RETENTIONS, Settings
from lakewright.config.values import Cron, Duration, OneOrMany, OneOrMore, TimeZone

DEFAULT_POOL = "default"

Workload = Literal["burst", "constant"]
if TYPE_CHECKING:
    WindowService = str
    SensedService = str
else:
    WindowService = Literal["auto", *(entry.name for entry in automatic_services()), "savepoint"]
    SensedService = Literal[*(entry.name for entry in SERVICES if entry.trigger in ("sensor", "opt_in"))]
Workers = Annotated[int, Field(ge=1, le=256)]


class IngestionConfig(Settings):
    """One scheduled run takes the backlog of all `burst` tables, `workers` of them at a time."""

    cron: Cron = "0 * * * *"
    timezone: TimeZone = "UTC"
    workers: Workers = 4


class PoolConfig(Settings):
    """A pool's `constant` tables stream in one process, `workers` at a time. A new run follows after `run_for`."""

    workers: Workers = 4
    run_for: Duration = timedelta(hours=1)


class WindowSettings(Settings):
    cron: Cron
    timezone: TimeZone = "UTC"
    duration: Duration = timedelta(hours=4)
    tables: OneOrMore[str] = ()
    services: OneOrMore[WindowService] = ("auto",)
    pause_writers: bool = True
    retries: Annotated[int, Field(ge=0, le=10)] = 2
    keep_savepoints: PositiveInt = 1  # of those that this window makes
    outside_writers: OutsideWriters | None = None

    @model_validator(mode="after")
    def _all_writers_or_none(self) -> Self:
        if self.outside_writers and not self.pause_writers:
            raise ValueError("`outside_writers` are stopped along with ours: leave out `pause_writers: false`")
        return self


class WindowConfig(WindowSettings):
    name: str

    @classmethod
    def of(cls, name: str, settings: WindowSettings, all_tables: Iterable[str]) -> "WindowConfig":
        tables = tuple(dict.fromkeys(settings.tables or all_tables))
        return cls.model_construct(**{**dict(settings), "name": name, "tables": tables})

    @property
    def service_order(self) -> list[str]:
        """The services run in this order, in which `auto` stands for those that the window does not name."""
        others = [entry.name for entry in automatic_services() if entry.name not in self.services]
        return [each for name in dict.fromkeys(self.services) for each in (others if name == "auto" else [name])]


class CleaningConfig(Settings):
    """This says when cleaning runs, and what it keeps of the tables that set no retention of their own."""

    cron: Cron = "0 23 * * *"
    timezone: TimeZone = "UTC"
    retain: Duration | None = None
    retain_commits: PositiveInt | None = None
    retain_versions: PositiveInt | None = None

    @model_validator(mode="after")
    def _one_retention(self) -> Self:
        if len(self.retention) > 1:
            raise ValueError(ONE_RETENTION)
        return self

    @property
    def retention(self) -> dict[str, object]:
        return self.model_dump(include=set(RETENTIONS), exclude_none=True)


class ClusteringConfig(Settings):
    """This says when every table is clustered, beside its writers."""

    cron: Cron = "0 3 * * 0"
    timezone: TimeZone = "UTC"


class VerificationConfig(Settings):
    """This says when every table that names a database is compared with it, and whether drift is then repaired."""

    cron: Cron
    timezone: TimeZone = "UTC"
    repair: bool = False


class UpkeepConfig(Settings):
    """These services start, beside the writers, as soon as a table's health calls for them."""

    services: OneOrMany[SensedService] = tuple(entry.name for entry in SERVICES if entry.trigger == "sensor")
    every: Duration = timedelta(minutes=5)
