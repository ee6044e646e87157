"""These are the control database's tables. A change here needs a migration, and a new `LATEST_REVISION`.

Every name has our prefix, because Dagster may keep its own tables in the same database.
"""

from datetime import UTC, datetime
from typing import Any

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

_Types = dict[str, Any]
_HASH, _WORD = sa.String(64), sa.String(32)
# SQLite numbers rows by itself only in a column of type INTEGER, which holds 64 bits there.
_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_LEASE = {"table_name": sa.Text, "holder": sa.Text, "expires_at": UtcTime}


def _table(name: str, key: _Types, required: _Types, nullable: _Types | None = None) -> sa.Table:
    """Define a table by the types of its primary key's columns, of the other required ones, and of the rest."""
    columns = [sa.Column(column, kind, primary_key=True) for column, kind in key.items()]
    columns += [sa.Column(column, kind, nullable=False) for column, kind in required.items()]
    columns += [sa.Column(column, kind) for column, kind in (nullable or {}).items()]
    return sa.Table(name, metadata, *columns)


# The primary key is what lets only one window pause a table.
pauses = _table("lakewright_pauses", key={"table_id": _HASH}, required={"token": _WORD, **_LEASE})
writers = _table("lakewright_writers", key={"table_id": _HASH, "token": _WORD}, required=_LEASE)
# A hold is a pause by hand. No process renews it, and windows pass it.
holds = _table("lakewright_holds", key={"table_id": _HASH}, required=_LEASE)

# A row is a service that windows have deferred.
waits = _table(
    "lakewright_waits", key={"table_id": _HASH, "service": _WORD}, required={"since": UtcTime, "windows": sa.Integer}
)

# A row is the heartbeat of a Dagster run's process.
presence = _table(
    "lakewright_presence", key={"token": _WORD}, required={"dagster_run_id": sa.Text, "expires_at": UtcTime}
)

# `target` is a hash of where in which catalog. While a sync is under way, its process has the `token`.
syncs = _table(
    "lakewright_syncs",
    key={"table_id": _HASH, "target": _HASH},
    required={"asked_again": sa.Boolean, "failures": sa.Integer},
    nullable={
        "token": _WORD,
        "expires_at": UtcTime,
        "mark": sa.JSON,
        "synced_at": UtcTime,
        "compared_at": UtcTime,
        "failed_at": UtcTime,
        "error": sa.Text,
    },
)

# A row says that a window has stopped a table's outside writers, and must restart them.
stops = _table(
    "lakewright_stops",
    key={"table_id": _HASH, "window_name": sa.String(128)},
    required={"token": _WORD, "since": UtcTime, "expires_at": UtcTime},
    nullable={"error": sa.Text},
)

_RUN_START = {"table_id": _HASH, "table_name": sa.Text, "kind": _WORD, "started_at": UtcTime}
_RUN_END = {"ended_at": UtcTime, "instant": _WORD, "error": sa.Text}
runs = _table(
    "lakewright_runs",
    key={"id": _SERIAL},
    required={**_RUN_START, "expires_at": UtcTime, "outcome": _WORD, "counts": sa.JSON},
    nullable={"label": sa.Text, "dagster_run_id": sa.Text, "reason": sa.Text, **_RUN_END},
)
sa.Index("lakewright_runs_by_kind", runs.c.table_id, runs.c.kind, runs.c.id)
sa.Index("lakewright_runs_by_table", runs.c.table_id, runs.c.id)
sa.Index("lakewright_runs_by_outcome", runs.c.outcome)

# A project is known by a hash of its root. `schedules` says when each window's schedule was first seen.
# Whoever changes a project's statuses or alerts first updates this row, so that processes take turns.
monitors = _table(
    "lakewright_monitors", key={"project_id": _HASH}, required={"changed_at": UtcTime, "schedules": sa.JSON}
)
statuses = _table("lakewright_statuses", key={"project_id": _HASH, "table_id": _HASH}, required={"status": sa.JSON})
samples = _table(
    "lakewright_samples",
    key={"table_id": _HASH, "taken_at": UtcTime},
    required={"expires_at": UtcTime, "figures": sa.JSON},
)

# An alert is open for as long as its row exists.
alerts = _table(
    "lakewright_alerts",
    key={"project_id": _HASH, "subject": sa.String(255), "key": _HASH},
    required={"seen_at": UtcTime, "alert": sa.JSON},
)

# A destination is known by a hash, since its URL is a secret. `last_sent` is by kind of message.
# Until `free_at` a process is sending to it, or a retry waits.
destinations = _table(
    "lakewright_destinations",
    key={"project_id": _HASH, "destination": _HASH},
    required={"free_at": UtcTime, "failures": sa.Integer, "last_sent": sa.JSON},
    nullable={"error": sa.Text},
)

# A notice is something that a destination has yet to be told.
notices = _table(
    "lakewright_notices",
    key={"id": _SERIAL},
    required={"project_id": _HASH, "destination": _HASH, "queued_at": UtcTime, "cleared": sa.Boolean, "alert": sa.JSON},
)
