"""A run is told its tables in its config, and makes a step for each, or for each group of them."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import dagster as dg
from pydantic import Field

from dagster_lakewright.fleet import Fleet, Work
from dagster_lakewright.reporting import errors_as_failures
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.values import identifier
from lakewright.errors import ConfigError

if TYPE_CHECKING:
    from lakewright.project import Project

TABLES_PER_GROUP = 50

_Step = Callable[[dg.OpExecutionContext, Any, Fleet, "Project"], None]


class Tables(dg.Config):
    tables: list[str] = Field(default=[], description="The tables to work on. By default, all that the job is for.")


def single_step_job(
    fleet: Fleet, name: str, step: _Step, work: Work = "maintenance", one_at_a_time: bool = True
) -> dg.JobDefinition:
    """Build a job of one step. The function's docstring describes it, and its `config` parameter gives its config."""

    def run(context: dg.OpExecutionContext, config: dg.Config, lakewright: LakewrightResource) -> None:
        with errors_as_failures():
            step(context, config, fleet, lakewright.project_of_run(context.run_id))

    run.__annotations__["config"] = step.__annotations__["config"]
    op = dg.op(name=fleet.op_name(name), description=step.__doc__)(run)
    return fleet.job(name, op.alias(name), step.__doc__ or "", work, fleet.one_at_a_time(name) if one_at_a_time else {})


def checked_tables(fleet: Fleet, project: "Project", tables: Sequence[str]) -> list[str]:
    """A misspelt name is refused before any table is touched."""
    for table in tables:
        if project.table_config(table).name not in fleet.specs:
            raise ConfigError(f"Table {table!r} is new. Reload the definitions, and launch the run again.")
    return list(dict.fromkeys(tables))


def step_for_each(tables: Sequence[str]) -> Iterator[dg.DynamicOutput[None]]:
    """Dagster runs such steps in the order of their names, so each has its number before its table.

    No value is passed, so nothing is stored, and a run can be re-executed on another machine.
    """
    for number, table in enumerate(tables, 1):
        yield dg.DynamicOutput(None, mapping_key=f"{number:0{len(str(len(tables)))}}_{identifier(table)}")


def table_of_step(context: dg.OpExecutionContext, fleet: Fleet) -> str:
    name = str(context.get_mapping_key()).partition("_")[2]
    if table := next((table for table in fleet.specs if identifier(table) == name), None):
        return table
    raise ConfigError(f"The project no longer has the table {name!r}. Launch a new run.")


def step_for_each_group(tables: Sequence[str]) -> Iterator[dg.DynamicOutput[None]]:
    """A group's step is named after the places of its tables in the list, such as `051_to_100`."""
    for start in range(0, len(tables), TABLES_PER_GROUP):
        end = min(start + TABLES_PER_GROUP, len(tables))
        yield dg.DynamicOutput(None, mapping_key=f"{start + 1:0{len(str(len(tables)))}}_to_{end}")


def tables_of_group(context: dg.OpExecutionContext, tables: Sequence[str]) -> Sequence[str]:
    first, last = map(int, str(context.get_mapping_key()).split("_to_"))
    return tables[first - 1 : last]
