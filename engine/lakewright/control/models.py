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


def _table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(name, metadata, *parts)


# The primary key is what lets only one window pause a table.
pauses = _table(
    "lakewright_pauses",
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("token", sa.String(32), nullable=False),
    sa.Column("table_name", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

writers = _table(
    "lakewright_writers",
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("token", sa.String(32), primary_key=True),
    sa.Column("table_name", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

# A hold is a pause by hand. No process renews it, and windows pass it.
holds = _table(
    "lakewright_holds",
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("table_name", sa.Text, nullable=False),
    sa.Column("holder", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

# A row is a service that windows have deferred.
waits = _table(
    "lakewright_waits",
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("service", sa.String(32), primary_key=True),
    sa.Column("since", UtcTime, nullable=False),
    sa.Column("windows", sa.Integer, nullable=False),
)

# A row is the heartbeat of a Dagster run's process.
presence = _table(
    "lakewright_presence",
    sa.Column("token", sa.String(32), primary_key=True),
    sa.Column("dagster_run_id", sa.Text, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
)

# `target` is a hash of where in which catalog. While a sync is under way, its process has the `token`.
syncs = _table(
    "lakewright_syncs",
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
stops = _table(
    "lakewright_stops",
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("window_name", sa.String(128), primary_key=True),
    sa.Column("token", sa.String(32), nullable=False),
    sa.Column("since", UtcTime, nullable=False),
    sa.Column("expires_at", UtcTime, nullable=False),
    sa.Column("error", sa.Text),
)

runs = _table(
    "lakewright_runs",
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


# A project is known by a hash of its root.
# Whoever changes a project's statuses or alerts first updates this row, so that processes take turns.
monitors = _table(
    "lakewright_monitors",
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("changed_at", UtcTime, nullable=False),
    sa.Column("schedules", sa.JSON, nullable=False),  # when each window's schedule was first seen
)

statuses = _table(
    "lakewright_statuses",
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("status", sa.JSON, nullable=False),
)

samples = _table(
    "lakewright_samples",
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("taken_at", UtcTime, primary_key=True),
    sa.Column("expires_at", UtcTime, nullable=False),
    sa.Column("figures", sa.JSON, nullable=False),
)

# An alert is open for as long as its row exists.
alerts = _table(
    "lakewright_alerts",
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("subject", sa.String(255), primary_key=True),
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("seen_at", UtcTime, nullable=False),
    sa.Column("alert", sa.JSON, nullable=False),
)

# A destination is known by a hash, since its URL is a secret.
destinations = _table(
    "lakewright_destinations",
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("destination", sa.String(64), primary_key=True),
    sa.Column("free_at", UtcTime, nullable=False),  # until then a process is sending to it, or a retry waits
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("last_sent", sa.JSON, nullable=False),  # by kind of message
)

# A notice is something that a destination has yet to be told.
notices = _table(
    "lakewright_notices",
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("project_id", sa.String(64), nullable=False),
    sa.Column("destination", sa.String(64), nullable=False),
    sa.Column("queued_at", UtcTime, nullable=False),
    sa.Column("cleared", sa.Boolean, nullable=False),
    sa.Column("alert", sa.JSON, nullable=False),
)
