"""Add each table's status and its history, open alerts, and the queue of their notices."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "lakewright_monitors",
        sa.Column("project_id", sa.String(64), primary_key=True),
        sa.Column("changed_at", sa.DateTime, nullable=False),
        sa.Column("schedules", sa.JSON, nullable=False),
    )
    op.create_table(
        "lakewright_statuses",
        sa.Column("project_id", sa.String(64), primary_key=True),
        sa.Column("table_id", sa.String(64), primary_key=True),
        sa.Column("status", sa.JSON, nullable=False),
    )
    op.create_table(
        "lakewright_samples",
        sa.Column("table_id", sa.String(64), primary_key=True),
        sa.Column("taken_at", sa.DateTime, primary_key=True),
        sa.Column("expires_at", sa.DateTime, nullable=False),
        sa.Column("figures", sa.JSON, nullable=False),
    )
    op.create_table(
        "lakewright_alerts",
        sa.Column("project_id", sa.String(64), primary_key=True),
        sa.Column("subject", sa.String(255), primary_key=True),
        sa.Column("key", sa.String(64), primary_key=True),
        sa.Column("seen_at", sa.DateTime, nullable=False),
        sa.Column("alert", sa.JSON, nullable=False),
    )
    op.create_table(
        "lakewright_destinations",
        sa.Column("project_id", sa.String(64), primary_key=True),
        sa.Column("destination", sa.String(64), primary_key=True),
        sa.Column("free_at", sa.DateTime, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
        sa.Column("last_sent", sa.JSON, nullable=False),
    )
    op.create_table(
        "lakewright_notices",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("project_id", sa.String(64), nullable=False),
        sa.Column("destination", sa.String(64), nullable=False),
        sa.Column("queued_at", sa.DateTime, nullable=False),
        sa.Column("cleared", sa.Boolean, nullable=False),
        sa.Column("alert", sa.JSON, nullable=False),
    )
