"""These Dagster runs execute in this process, and are recorded in the project's instance with no daemon."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import dagster as dg

# The public `execute_in_process` records no code location, and the UI cannot re-execute a run without one.
from dagster._core.definitions.job_base import InMemoryJob
from dagster._core.execution.api import execute_run
from dagster._core.remote_origin import RegisteredCodeLocationOrigin, RemoteRepositoryOrigin

from dagster_lakewright.assets import chunk_set_name
from dagster_lakewright.fleet import Fleet, LakewrightTranslator
from dagster_lakewright.ingestion import INGEST_JOB
from dagster_lakewright.sensors import register_chunks
from dagster_lakewright.workspace import LOCATION_NAME, definitions_of, prepare_home
from lakewright.config.project import ProjectConfig, load_project
from lakewright.config.values import identifier
from lakewright.errors import LakewrightError
from lakewright.project import Project

_QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}


class RunFailedError(LakewrightError):
    """A run ended in failure. The message has the cause for each table that failed."""


@dataclass(frozen=True, slots=True)
class FinishedRun:
    title: str  # "load orders", "ingest", "window nightly" or "clean"
    run_id: str
    seconds: float
    commits: int
    totals: Mapping[str, int]  # each count in the run's metadata, summed over its tables and commits


class LocalRuns:
    """Each method runs a job of the project, and returns when that has succeeded, or raises RunFailedError."""

    def __init__(self, project: ProjectConfig, instance: dg.DagsterInstance) -> None:
        self.project, self.instance = project, instance
        self._fleet = Fleet(project, LakewrightTranslator())
        self._repository = definitions_of(project.file).get_repository_def()

    @classmethod
    @contextmanager
    def open(cls, project_file: str | os.PathLike[str]) -> Iterator["LocalRuns"]:
        project = load_project(project_file)
        with dg.DagsterInstance.from_config(str(prepare_home(project.file))) as instance:
            yield cls(project, instance)

    def load(self, table: str) -> FinishedRun:
        """Load all the table's chunks in one run."""
        with Project.open(self.project.file) as project:
            chunks = register_chunks(self.instance, chunk_set_name(self._fleet, table), project.load_chunks(table))
        if not chunks:
            raise RunFailedError(f"Table {table!r} has no file to load. Check `initial_load` in {self.project.file}.")
        job, key = self._repository.get_implicit_global_asset_job_def(), self._fleet.load_key(table)
        tags = {"dagster/asset_partition_range_start": chunks[0], "dagster/asset_partition_range_end": chunks[-1]}
        return self._run(f"load {table}", job, tags=tags, asset_selection={key})

    def ingest(self) -> FinishedRun:
        """Take the backlog of every table, the constant ones too."""
        return self.job(INGEST_JOB, tables=list(self.project.tables))

    def window(self, name: str) -> FinishedRun:
        return self._run(f"window {name}", self._repository.get_job(identifier(name)))

    def clean(self) -> FinishedRun:
        return self.job("clean")

    def job(self, name: str, **config: object) -> FinishedRun:
        """Run `ingest`, a service, `pause`, `resume` or `restore`, with this config for its step."""
        return self._run(name, self._repository.get_job(name), ops={name: {"config": config}})

    def _run(self, title: str, job: dg.JobDefinition, ops: object = None, **options: Any) -> FinishedRun:
        started = time.monotonic()
        repository = RemoteRepositoryOrigin(RegisteredCodeLocationOrigin(LOCATION_NAME), self._repository.name)
        config, origin = {**_QUIET, "ops": ops or {}}, repository.get_job_origin(job.name)
        tags = {**job.run_tags, **options.pop("tags", {})}
        run = self.instance.create_run_for_job(job, run_config=config, tags=tags, remote_job_origin=origin, **options)
        result = execute_run(InMemoryJob(job), run, self.instance)
        if not result.success:
            causes = [_cause(event) for event in result.get_step_failure_events()] or ["It was interrupted."]
            raise RunFailedError(f"The run '{title}' failed.", *(line for each in causes for line in each.splitlines()))
        return _summarize(title, result, time.monotonic() - started)


def run_all_jobs(
    project_file: str | os.PathLike[str], on_finish: Callable[[FinishedRun], None] = lambda run: None
) -> list[FinishedRun]:
    """Load each table, ingest, run each window and clean. The first run that fails raises RunFailedError."""
    finished: list[FinishedRun] = []
    with LocalRuns.open(project_file) as runs:
        loads = [partial(runs.load, name) for name, table in runs.project.tables.items() if table.initial_load]
        windows = [partial(runs.window, name) for name in runs.project.windows]
        for start in [*loads, partial(runs.ingest), *windows, partial(runs.clean)]:
            finished.append(start())
            on_finish(finished[-1])
    return finished


def _cause(failure: dg.DagsterEvent) -> str:
    data = failure.step_failure_data
    if data.error and data.error.cls_name == dg.DagsterExecutionInterruptedError.__name__:
        return f"{failure.step_key}: interrupted. Commits made so far stand, and the next run goes on from them."
    description = data.user_failure_data and data.user_failure_data.description
    return f"{failure.step_key}: {description or data.error_display_string}"


def _summarize(title: str, result: dg.JobExecutionResult, seconds: float) -> FinishedRun:
    written = [e.step_materialization_data.materialization.metadata for e in result.get_asset_materialization_events()]
    observed = [e.asset_observation_data.asset_observation.metadata for e in result.get_asset_observation_events()]
    totals: Counter[str] = Counter()
    for metadata in (*written, *observed):
        totals.update({name: entry.value for name, entry in metadata.items() if isinstance(entry.value, int)})
    return FinishedRun(title, result.run_id, seconds, sum("operation" in each for each in written), dict(totals))
