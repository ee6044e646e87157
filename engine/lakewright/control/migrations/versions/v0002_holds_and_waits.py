"""Add pauses by hand, deferred services, live Dagster runs, and why each run happened."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("lakewright_runs", sa.Column("reason", sa.Text))
    op.create_index("lakewright_runs_by_kind", "lakewright_runs", ["table_id", "kind", "id"])
    op.create_table(
        "lakewright_holds",
        sa.Column("table_id", sa.String(64), primary_key=True),
        sa.Column("table_name", sa.Text, nullable=False),
        sa.Column("holder", sa.Text, nullable=False),
        sa.Column("expires_at", sa.DateTime, nullable=False),
    )
    op.create_table(
        "lakewright_waits",
        sa.Column("table_id", sa.String(64), primary_key=True),
        sa.Column("service", sa.String(32), primary_key=True),
        sa.Column("since", sa.DateTime, nullable=False),
        sa.Column("windows", sa.Integer, nullable=False),
    )
    op.create_table(
        "lakewright_presence",
        sa.Column("token", sa.String(32), primary_key=True),
        sa.Column("dagster_run_id", sa.Text, nullable=False),
        sa.Column("expires_at", sa.DateTime, nullable=False),
    )
