"""This registry of table services feeds the commands, windows, health, and Dagster's jobs and sensors.

`lakewright --help` and Dagster's definitions read it, so it imports nothing heavy, and names each class as text.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from lakewright.errors import ConfigError

OptionKind = Literal["flag", "count", "duration", "size", "columns"]


@dataclass(frozen=True, slots=True)
class Option:
    """An option is a field of a service's class that its command and job offer. A tuple as `kind` lists choices."""

    name: str
    kind: OptionKind | tuple[str, ...]
    help: str
    risk_for_all_tables: str | None = None  # With this set, a job takes the option only for tables that are named.
    is_lifetime: bool = False  # Data goes after this duration.

    def check(self, value: object, spelling: str) -> None:
        """Refuse a value that is likely to be a slip, and would destroy data."""
        from lakewright.config.values import why_not_minutes

        if self.is_lifetime and (cause := why_not_minutes(value)):
            raise ConfigError(f"{spelling}: {cause}.")


@dataclass(frozen=True, slots=True)
class ServiceEntry:
    """An entry holds all that is known of a service without importing it."""

    name: str
    implementation: str  # its subclass of `lakewright.services.service.Service`, as `module:Class`
    ledger_kind: str  # what the run ledger calls its runs
    summary: str = ""  # the help of its command, whose first line also describes its job
    options: tuple[Option, ...] = ()
    exclusive: tuple[str, ...] = ()  # options that replace the same setting of the project, so at most one is given
    # This starts it outside windows once it is due. `sensor` is the sensor of `upkeep.services`, `opt_in` is that
    # sensor if the setting lists it, and `recovery` is a sensor of its own whose runs never queue.
    # A service that is `manual` is never due, and has a command and a job that are written by hand.
    trigger: Literal["sensor", "opt_in", "recovery", "manual"] = "sensor"
    min_interval: timedelta | None = None  # how long a sensor waits after its last run on a table
    schedule: str | None = None  # the section of the project file whose `cron` runs it on every table
    resumes: str | None = None  # the action of the pending instants that it finishes once their process has died
    follows_project: bool = True  # whether a table that is given by its path still gets its project's settings
    changes_rows: bool = False  # whether readers see other rows afterwards
    prunes_ledger: bool = False  # whether the table's old ledger entries are deleted after it


_MAX_BYTES = Option("max_bytes", "size", "Take a table's worst files first, and read no more than this: 10GiB.")
_MAX_TIME = Option("max_time", "duration", "Start no step on a table that would end later: 30m.")
_SORT_BY_HELP = "Sort by these, given as a,b on the command line. By default, the table's sort_by."
_TTL_HELP = "Such as 90d. By default, the table's partition_ttl."
_UNDOES = "undo other engines' work on every table"
_DROPS_PARTITIONS = "drop partitions of every table"

# In the order in which they run on one table: each leaves less for the next, and archival waits for cleaning.
SERVICES = [
    ServiceEntry(
        "rollback",
        "lakewright.services.rollback:Rollback",
        "rollback",
        "Remove the writes whose process has died.\n\n"
        "None of their rows was ever visible. A write that shows life is left alone.",
        (Option("outside", "flag", "Other engines' jobs have ended for good: remove their silent work too.", _UNDOES),),
        trigger="recovery",
        follows_project=False,
    ),
    ServiceEntry(
        "expire",
        "lakewright.services.expiry:Expiry",
        "expiry",
        "Drop the partitions that are past their time to live.",
        (
            Option("ttl", "duration", _TTL_HELP, _DROPS_PARTITIONS, is_lifetime=True),
            Option("by", ("last_write", "date"), "What a partition's age goes by.", _DROPS_PARTITIONS),
        ),
        changes_rows=True,
    ),
    ServiceEntry(
        "cluster",
        "lakewright.services.clustering:Clustering",
        "clustering",
        "Join small files, split large ones, and sort their rows.",
        (
            Option("sort_by", "columns", _SORT_BY_HELP),
            Option("order", ("linear", "z", "hilbert"), "How several sort columns combine."),
            _MAX_BYTES,
            _MAX_TIME,
        ),
        min_interval=timedelta(hours=1),  # Each clustering holds archival up until its old files are cleaned.
        schedule="clustering",
    ),
    ServiceEntry(
        "compact",
        "lakewright.services.compaction:Compaction",
        "compaction",
        "Fold a table's log files into new base files.",
        (Option("step", ("schedule", "execute"), "Only save a plan, or only run saved ones."), _MAX_BYTES, _MAX_TIME),
        resumes="compaction",
        follows_project=False,
    ),
    ServiceEntry(
        "compact_logs",
        "lakewright.services.log_compaction:LogCompaction",
        "log_compaction",
        "Join small log files, and rewrite no base file.",
        (_MAX_BYTES, _MAX_TIME),
        follows_project=False,
    ),
    ServiceEntry(
        "clean",
        "lakewright.services.cleaning:Cleaning",
        "cleaning",
        "Delete a table's superseded files.\n\nDead writes are rolled back first. With no retention given, "
        "the table's own applies, which is 24 hours unless set.",
        (
            Option("retain_commits", "count", "Keep the files that the last N commits need."),
            Option("retain", "duration", "Keep the files that were in use this long ago: 24h, 7d.", is_lifetime=True),
            Option("retain_versions", "count", "Keep the last N versions of each file."),
            Option("all_orphans", "flag", "Also delete the data files that no instant explains."),
            _MAX_TIME,
        ),
        exclusive=("retain_commits", "retain", "retain_versions"),
        trigger="opt_in",
        schedule="cleaning",
        resumes="clean",
        prunes_ledger=True,
    ),
    ServiceEntry(
        "archive",
        "lakewright.services.archival:Archival",
        "archival",
        "Move old instants to the history timeline.",
        (Option("keep_commits", "count", "How many stay. By default, the table's timeline_commits."), _MAX_TIME),
    ),
    ServiceEntry("savepoint", "lakewright.services.savepoints:CreateSavepoint", "savepoint", trigger="manual"),
    ServiceEntry("release_savepoint", "lakewright.services.savepoints:ReleaseSavepoint", "release", trigger="manual"),
    ServiceEntry("restore", "lakewright.services.restore:Restore", "restore", trigger="manual", changes_rows=True),
]


def automatic_services() -> list[ServiceEntry]:
    """Return the services that can be due, in the order in which they run."""
    return [entry for entry in SERVICES if entry.trigger != "manual"]


def find_service(name: str, among: list[ServiceEntry] = SERVICES) -> ServiceEntry:
    for entry in among:
        if entry.name == name:
            return entry
    raise ConfigError(f"There is no service {name!r}. Choose from: {', '.join(entry.name for entry in among)}.")


def service_that_settles(action: str) -> str:
    """Name the service that deals with a pending instant whose process has died."""
    return next((entry.name for entry in SERVICES if entry.resumes == action), "rollback")
