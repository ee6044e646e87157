"""This job compares tables with their databases. What it finds is each table's check `drift`."""

from functools import partial
from typing import TYPE_CHECKING

import dagster as dg
from pydantic import Field

from dagster_lakewright.fleet import Fleet
from dagster_lakewright.jobs.operations import run_on_each_table
from dagster_lakewright.jobs.tables import Tables, checked_tables
from dagster_lakewright.reporting import materialization
from lakewright.errors import TableNotFoundError

if TYPE_CHECKING:
    from lakewright.project import Project

VERIFY_JOB = "verify_tables"


class VerifyConfig(Tables):
    repair: bool | None = Field(default=None, description="Mend the drift. By default, as `verification` says.")


def verify_tables(context: dg.OpExecutionContext, config: VerifyConfig, fleet: Fleet, project: "Project") -> None:
    """Compare each table with its database, and set its check `drift`. With `repair`, mend the rows that differ."""
    settings = project.config.verification
    repairs = bool(settings and settings.repair) if config.repair is None else config.repair

    def ingest(table: str) -> None:
        for batch in project.ingest(table, context.log.info):
            context.log_event(materialization(fleet.key(table), batch, project))

    def verify(table: str) -> str:
        if paused_by := project.paused_by(table):
            return f"passed over, as it is paused by {paused_by}"
        sources = project.sources(table, context.log.info)
        if sources.awaits_load():
            return "passed over until its initial load has finished"
        try:
            # A stream takes its own input. For any other table, that may be an hour away.
            is_streaming = project.table_config(table).workload == "constant"
            catch_up = None if is_streaming and not repairs else partial(ingest, table)
            repaired = sources.repair(0, catch_up=catch_up) if repairs else None
            found = repaired.after if repaired else sources.verify(0, catch_up=catch_up)
        except TableNotFoundError:
            return "not created yet"
        lines = [repaired.before.summary, repaired.summary] if repaired and repaired.instants else []
        advice = None if found.is_equal else (repaired or found).advice
        lines += [found.summary, advice] if advice else [found.summary]
        context.log_event(dg.AssetObservation(fleet.key(table), metadata={"verification": ". ".join(lines)}))
        return ". ".join(lines)

    with_database = [name for name, table in fleet.config.tables.items() if table.verify]
    run_on_each_table(context, checked_tables(fleet, project, config.tables or with_database), verify)
