"""`alerts` sets the limits that each table is checked against, and who hears when one is passed."""

from datetime import timedelta
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, ByteSize, Field, NonNegativeInt, SecretStr

from lakewright.config.table import Settings
from lakewright.config.values import Duration, OneOrMany, require

Check = Literal[
    "reachable",
    "stuck_instant",
    "freshness",
    "source_lag",
    "compaction_backlog",
    "cleaning_overdue",
    "small_files",
    "quarantined_rows",
    "vanished_columns",
    "log_gaps",
    "drift",
    "outside_writer",
    "catalog_sync",
]

CHECKS: dict[Check, str] = {
    "reachable": "The table and each of its sources can be read.",
    "stuck_instant": "No instant has been pending for longer than `alerts.stuck_after`.",
    "freshness": "No source has input that has waited for longer than `alerts.stale_after`.",
    "source_lag": "No source stays more than `alerts.max_lag` messages or `alerts.max_lag_files` files ahead.",
    "compaction_backlog": "No file slice has logs past `alerts.max_log_age` or `alerts.max_log_size`.",
    "cleaning_overdue": "No file has been past the retention for longer than `alerts.clean_within`.",
    "small_files": "No partition has more than `alerts.max_small_files` small files.",
    "quarantined_rows": "No more than `alerts.max_quarantined` rows are in quarantine.",
    "vanished_columns": "Each source still has its columns, but for those under `renamed` or `dropped`.",
    "log_gaps": "No change log has left a change untold, such as a new column's default, since the rows were checked.",
    "drift": "The last comparison with its database, if there was one, found no difference.",
    "outside_writer": "No other engine is writing, or has within a day, without the table's lock.",
    "catalog_sync": "The last sync of the catalog succeeded, and no commit has long waited for one.",
}
_NOT_A_URL = "not a URL; give one of Apprise's, such as slack://TOKEN/CHANNEL, or a webhook's"


def _ui_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError("give the http or https address of the UI, with no password: it goes into every alert")
    return url


class Limits(Settings):
    """A table's checks fail past these limits. A limit that is left out follows the table's schedules."""

    stuck_after: Duration = timedelta(minutes=30)
    stale_after: Duration | None = None
    max_lag: NonNegativeInt = 100_000
    max_lag_files: NonNegativeInt = 100
    lag_for: Duration | None = None
    max_log_age: Duration | None = None
    max_log_size: ByteSize = ByteSize(2**30)
    clean_within: Duration | None = None
    max_small_files: NonNegativeInt = 25
    max_quarantined: NonNegativeInt = 0
    ignore: OneOrMany[Check] = ()


class AlertsConfig(Limits):
    """These are the limits of every table, those of single `tables`, and where alerts go."""

    notify: OneOrMany[Annotated[SecretStr, require(lambda url: "://" in url.get_secret_value(), _NOT_A_URL)]] = ()
    ui_url: Annotated[str, AfterValidator(_ui_url)] | None = None
    group_for: Duration = timedelta(minutes=5)
    missed_after: Duration = timedelta(minutes=15)
    check_timeout: Duration = timedelta(seconds=25)
    tables: dict[str, Limits] = Field(default_factory=dict)

    def limits(self, table: str) -> Limits:
        own = self.tables.get(table)
        return self.model_copy(update={name: getattr(own, name) for name in own.model_fields_set}) if own else self
