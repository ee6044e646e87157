"""Create the pause leases, the writer leases and the run ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    for name, many_per_table in (("lakewright_pauses", False), ("lakewright_writers", True)):
        op.create_table(
            name,
            sa.Column("table_id", sa.String(64), primary_key=True),
            sa.Column("token", sa.String(32), primary_key=many_per_table, nullable=False),
            sa.Column("table_name", sa.Text, nullable=False),
            sa.Column("holder", sa.Text, nullable=False),
            sa.Column("expires_at", sa.DateTime, nullable=False),
        )
    op.create_table(
        "lakewright_runs",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("table_id", sa.String(64), nullable=False),
        sa.Column("table_name", sa.Text, nullable=False),
        sa.Column("kind", sa.String(32), nullable=False),
        sa.Column("label", sa.Text),
        sa.Column("dagster_run_id", sa.Text),
        sa.Column("started_at", sa.DateTime, nullable=False),
        sa.Column("expires_at", sa.DateTime, nullable=False),
        sa.Column("ended_at", sa.DateTime),
        sa.Column("outcome", sa.String(32), nullable=False),
        sa.Column("instant", sa.String(32)),
        sa.Column("counts", sa.JSON, nullable=False),
        sa.Column("error", sa.Text),
    )
    op.create_index("lakewright_runs_by_table", "lakewright_runs", ["table_id", "id"])
    op.create_index("lakewright_runs_by_outcome", "lakewright_runs", ["outcome"])
