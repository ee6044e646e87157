"""A project file as one `Definitions`. Building it opens no table and no database."""

import os

import dagster as dg

from dagster_lakewright.assets import build_load_asset, build_table_asset
from dagster_lakewright.jobs import schedule_cleaning, schedule_ingestion, schedule_window
from dagster_lakewright.resource import LakewrightResource
from dagster_lakewright.sensors import build_chunk_sensor, build_stuck_sensor
from dagster_lakewright.translator import LakewrightTranslator
from lakewright.config.project import ProjectConfig, WindowConfig, load_project
from lakewright.errors import ConfigError


def build_definitions(
    project_file: str | os.PathLike[str], translator: LakewrightTranslator | None = None
) -> dg.Definitions:
    """Build the assets, jobs, schedules and sensors of a project. A bad project file is a ConfigError."""
    project = load_project(project_file)
    translator = translator or LakewrightTranslator()
    specs = {name: translator.get_asset_spec(table) for name, table in project.tables.items()}
    keys = {name: spec.key for name, spec in specs.items()}
    loaded = [name for name, table in project.tables.items() if table.initial_load]

    schedules = [
        schedule_ingestion(project.ingestion, keys),
        *(_schedule_window(project, window, keys) for window in project.windows.values()),
        schedule_cleaning(project.cleaning, keys),
    ]
    return dg.Definitions(
        assets=[
            *(build_table_asset(table, specs[name]) for name, table in project.tables.items()),
            *(build_load_asset(project.tables[name], specs[name]) for name in loaded),
        ],
        jobs=[schedule.job for schedule in schedules],
        schedules=schedules,
        sensors=[build_stuck_sensor(keys), *([build_chunk_sensor(loaded)] if loaded else [])],
        resources={"lakewright": LakewrightResource(project_file=str(project.file))},
        # A process per step costs seconds for each table, and lives on when its run is killed.
        executor=dg.in_process_executor,
    )


def _schedule_window(
    project: ProjectConfig, window: WindowConfig, keys: dict[str, dg.AssetKey]
) -> dg.ScheduleDefinition:
    try:
        return schedule_window(window, keys)
    except dg.DagsterInvalidDefinitionError as error:
        raise ConfigError(f"{project.file}: window {window.name!r}: Dagster refuses it; change it. {error}") from None
