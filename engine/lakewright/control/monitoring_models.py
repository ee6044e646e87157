"""These tables of the control database hold checks and alerts. A project is known by a hash of its root."""

import sqlalchemy as sa

from lakewright.control.models import UtcTime, metadata

# Whoever changes a project's statuses or alerts first updates this row, so that processes take turns.
monitors = sa.Table(
    "lakewright_monitors",
    metadata,
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("changed_at", UtcTime, nullable=False),
    sa.Column("schedules", sa.JSON, nullable=False),  # when each window's schedule was first seen
)

statuses = sa.Table(
    "lakewright_statuses",
    metadata,
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("status", sa.JSON, nullable=False),
)

samples = sa.Table(
    "lakewright_samples",
    metadata,
    sa.Column("table_id", sa.String(64), primary_key=True),
    sa.Column("taken_at", UtcTime, primary_key=True),
    sa.Column("expires_at", UtcTime, nullable=False),
    sa.Column("figures", sa.JSON, nullable=False),
)

# An alert is open for as long as its row exists.
alerts = sa.Table(
    "lakewright_alerts",
    metadata,
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("subject", sa.String(255), primary_key=True),
    sa.Column("key", sa.String(64), primary_key=True),
    sa.Column("seen_at", UtcTime, nullable=False),
    sa.Column("alert", sa.JSON, nullable=False),
)

# A destination is known by a hash, since its URL is a secret.
destinations = sa.Table(
    "lakewright_destinations",
    metadata,
    sa.Column("project_id", sa.String(64), primary_key=True),
    sa.Column("destination", sa.String(64), primary_key=True),
    sa.Column("free_at", UtcTime, nullable=False),  # until then a process is sending to it, or a retry waits
    sa.Column("failures", sa.Integer, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("last_sent", sa.JSON, nullable=False),  # by kind of message
)

# A notice is something that a destination has yet to be told.
notices = sa.Table(
    "lakewright_notices",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("project_id", sa.String(64), nullable=False),
    sa.Column("destination", sa.String(64), nullable=False),
    sa.Column("queued_at", UtcTime, nullable=False),
    sa.Column("cleared", sa.Boolean, nullable=False),
    sa.Column("alert", sa.JSON, nullable=False),
)
