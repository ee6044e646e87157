"""Add the state of catalog syncs, and the outside writers that a window has stopped."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "lakewright_syncs",
        sa.Column("table_id", sa.String(64), primary_key=True),
        sa.Column("target", sa.String(64), primary_key=True),
        sa.Column("token", sa.String(32)),
        sa.Column("expires_at", sa.DateTime),
        sa.Column("asked_again", sa.Boolean, nullable=False),
        sa.Column("mark", sa.JSON),
        sa.Column("synced_at", sa.DateTime),
        sa.Column("compared_at", sa.DateTime),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("failed_at", sa.DateTime),
        sa.Column("error", sa.Text),
    )
    op.create_table(
        "lakewright_stops",
        sa.Column("table_id", sa.String(64), primary_key=True),
        sa.Column("window_name", sa.String(128), primary_key=True),
        sa.Column("token", sa.String(32), nullable=False),
        sa.Column("since", sa.DateTime, nullable=False),
        sa.Column("expires_at", sa.DateTime, nullable=False),
        sa.Column("error", sa.Text),
    )
