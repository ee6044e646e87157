"""These are the control database's tables. A change here needs a migration, and a new `LATEST_REVISION`.

Every name has our prefix, because Dagster may keep its own tables in the same database.
"""

from datetime import UTC, datetime

import sqlalchemy as sa

VERSION_TABLE = "lakewright_version"
LATEST_REVISION = "0004"


class UtcTime(sa.TypeDecorator[datetime]):
    """A time is stored as UTC with no zone, since SQLite has none, and is aware in Python."""

    impl = sa.DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


metadata = sa.MetaData()

# The primary key is what lets only one window pause a table.
pauses = sa.Table(
    "lakewright_pauses",
    metadata,
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("token", sa.String(32), nullable=False),
    sa.Column("table_name", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

writers = sa.Table(
    "lakewright_writers",
    metadata,
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("token", sa.String(32), primary_key=True),
    sa.Column("table_name", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

# A hold is a pause by hand. No process renews it, and windows pass it.
holds = sa.Table(
    "lakewright_holds",
    metadata,
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("table_name", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

# A row is a service that windows have deferred.
waits = sa.Table(
    "lakewright_waits",
    metadata,
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("service", sa.String(32), primary_key=True),
    sa.Column("since", UtcTime, nullable=False),
    sa.Column("windows", sa.Integer, nullable=False),
)

# A row is the heartbeat of a Dagster run's process.
presence = sa.Table(
    "lakewright_presence",
    metadata,
    sa.Column("token", sa.String(32), primary_key=True),
    sa.Column("dagster_run_id", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

# `target` is a hash of where in which catalog. While a sync is under way, its process has the `token`.
syncs = sa.Table(
    "lakewright_syncs",
    metadata,
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("target", sa.String(64), primary_key=True),
    sa.Column("token", sa.String(32)),
    sa.Column("expires_at", UtcTime),
    sa.Column("asked_again", sa.Boolean, nullable=False),
    sa.Column("mark", sa.JSON),
    sa.Column("synced_at", UtcTime),
    sa.Column("compared_at", UtcTime),
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("failed_at", UtcTime),
    sa.Column("error", sa.Text),
)

# A row says that a window has stopped a table's outside writers, and must restart them.
stops = sa.Table(
    "lakewright_stops",
    metadata,
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("window_name", sa.String(128), primary_key=True),
    sa.Column("token", sa.String(32), nullable=False),
    sa.Column("since", UtcTime, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
    sa.Column("error", sa.Text),
)

runs = sa.Table(
    "lakewright_runs",
    metadata,
    # SQLite numbers rows by itself only in a column of type INTEGER, which holds 64 bits there.
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("table_id", sa.String(64), nullable=False),
    sa.Column("table_name", sa.Text, nullable=False),
    sa.Column("kind", sa.String(32), nullable=False),
    sa.Column("label", sa.Text),
    sa.Column("dagster_run_id", sa.Text),
    sa.Column("started_at", UtcTime, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
    sa.Column("ended_at", UtcTime),
    sa.Column("outcome", sa.String(32), nullable=False),
    sa.Column("instant", sa.String(32)),
    sa.Column("counts", sa.JSON, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("reason", sa.Text),
    sa.Index("lakewright_runs_by_kind", "table_id", "kind", "id"),
    sa.Index("lakewright_runs_by_table", "table_id", "id"),
    sa.Index("lakewright_runs_by_outcome", "outcome"),
)
