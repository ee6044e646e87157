"""One job ingests all `burst` tables, and one each pool of `constant` tables.

Neither is an asset job, which would record a plan for every table in every run, and show each idle table as failed
whenever one table fails. The engine's runner commits in threads of its own, out of the way of Dagster's slow events.
"""

import itertools
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any

import dagster as dg
from dagster._core.events import StepMaterializationData

from dagster_lakewright import checks
from dagster_lakewright.event_budget import EventBudget
from dagster_lakewright.fleet import Fleet
from dagster_lakewright.instance import POOL_TAG
from dagster_lakewright.jobs.tables import Tables, checked_tables
from dagster_lakewright.reporting import (
    clear_alerts,
    errors_as_failures,
    materialization,
    open_alert,
    reuse_connections,
    safe_message,
    step_failure,
)
from dagster_lakewright.resource import LakewrightResource
from lakewright.config.values import identifier
from lakewright.errors import LakewrightError

if TYPE_CHECKING:
    from lakewright.ingest.loop import BatchResult
    from lakewright.monitoring.status import CheckResult
    from lakewright.project import Project
    from lakewright.project.runner import IngestEvent

INGEST_JOB = "ingest"

_TIME_TO_STOP = timedelta(minutes=15)
Context = dg.OpExecutionContext

_STREAM_STEP = "stream"

_MOST_UNREPORTED = 10_000  # then the runner waits
_ROUNDS_BETWEEN_AUDITS = 4


def stream_job_name(pool: str) -> str:
    return f"stream_{identifier(pool)}"


def ingest(context: dg.OpExecutionContext, config: Tables, fleet: Fleet, project: "Project") -> None:
    """Take the backlog of the burst tables, side by side."""
    from lakewright.monitoring.schedules import firings

    # The next run queues behind this one, so one paused table would hold up the others for a whole window.
    schedule, now = fleet.config.ingestion, datetime.now(UTC)
    patience = next(firings(schedule.cron, schedule.timezone, now)) - now
    bursts = [name for name, table in fleet.config.tables.items() if table.workload == "burst"]
    tables = checked_tables(fleet, project, config.tables) or bursts
    for event in drain(context, fleet, project, tables, show_idle=False, patience=patience):
        context.log_event(event)


def build_stream_job(fleet: Fleet, pool: str) -> dg.JobDefinition:
    name = stream_job_name(pool)

    @dg.op(name=fleet.op_name(name))
    def step(context: dg.OpExecutionContext, lakewright: LakewrightResource) -> None:
        with errors_as_failures():
            _stream(context, fleet, lakewright.project_of_run(context.run_id), pool)

    longest = fleet.config.pools[pool].run_for + _TIME_TO_STOP
    tags = {POOL_TAG: f"{pool}@{fleet.id}", "dagster/max_runtime": str(int(longest.total_seconds()))}
    description = f"Stream the constant tables of the pool {pool}. A sensor starts the next run when this one ends."
    return fleet.job(name, step.alias(_STREAM_STEP), description, "constant", tags)


def drain(
    context: Context, fleet: Fleet, project: "Project", tables: list[str], show_idle: bool, patience: timedelta | None
) -> Iterator[dg.AssetMaterialization]:
    """Take the tables' backlog, and give an event for each commit. A table that fails spares the others.

    One that a window has paused is waited for, but no longer than `patience`.
    """
    from lakewright.project import SourceFailure

    held = project.pauses(tables, by_hand=True)
    for table, holder in held.items():
        context.log.warning(f"{table}: passed over, as it is paused by {holder}")
    tables = [table for table in tables if table not in held]
    committed, failed, are_alerted, began = set(), {}, True, time.monotonic()
    workers = project.config.ingestion.workers
    for event in _run_in_background(context, project, tables, workers=workers, patience=patience):
        if isinstance(event, SourceFailure):
            failed[event.table] = f"{event.table}: {safe_message(event.error)}"
            context.log.error(failed[event.table])
            are_alerted &= open_alert(context, project, event.table, event.error)
        elif event:
            committed.add(event.table)
            yield materialization(fleet.key(event.table), event, project)
    has_waited = patience is not None and time.monotonic() - began >= patience.total_seconds()
    passed_over = project.pauses(tables) if has_waited else {}
    healthy = [table for table in tables if table not in failed and table not in passed_over]
    clear_alerts(context, project, *healthy)
    context.log.info(f"Tables with new commits: {len(committed):,} of {len(tables):,}")
    for table in healthy if show_idle else ():
        if table not in committed:
            yield dg.AssetMaterialization(fleet.key(table), metadata={"result": "Up to date: no commit."})
    if failed:
        raise step_failure("\n".join(failed.values()), are_alerted)


def _stream(context: Context, fleet: Fleet, project: "Project", pool: str) -> None:
    """Serve the pool's tables for its `run_for`. A source that fails is alerted and retried, and fails no run."""
    from lakewright.project import SourceFailure

    tables, settings = fleet.pools[pool], project.config.pools[pool]
    reuse_connections(context)
    alerted = {each.table for each in project.monitor.alerts() if each.subject == f"job {context.run.job_name}"}
    failed: dict[str, str] = {}  # the source, by table
    committed: set[str] = set()
    # Every check's result must get its turn before the next run begins anew.
    pace = sum(len(project.table_config(table).checks) for table in tables) / (0.75 * settings.run_for.total_seconds())
    results, commits = _check_results(context, fleet, project, committed, pace), EventBudget["BatchResult"]()

    def report(waiting: Iterator[list["BatchResult"]]) -> None:
        for *earlier, last in waiting:
            committed.add(last.table)
            _store(context, materialization(fleet.key(last.table), last, project, earlier))

    options = {"workers": settings.workers, "continuous": True, "duration": settings.run_for}
    for event in _run_in_background(context, project, tables, **options):
        if isinstance(event, SourceFailure):
            failed[event.table] = event.source
            alerted.add(event.table)
            context.log.error(f"{event.table}: {safe_message(event.error)}")
            open_alert(context, project, event.table, event.error)
        elif event:
            commits.add(event.table, event)
            if event.table in alerted and failed.get(event.table, event.source) == event.source:
                alerted.remove(event.table)
                clear_alerts(context, project, event.table)
        report(commits.due())
        if result := next(results):
            _store(context, result)
    report(commits.rest())
    # A source that recovered with nothing to commit has now gone through a whole run without failing.
    clear_alerts(context, project, *(table for table in tables if table not in failed))


def _store(context: Context, event: dg.AssetMaterialization | dg.AssetCheckEvaluation) -> None:
    """Write an event straight to the instance. A step keeps each event that it logs, and a stream has too many."""
    data: StepMaterializationData | dg.AssetCheckEvaluation
    if isinstance(event, dg.AssetMaterialization):
        kind, data = dg.DagsterEventType.ASSET_MATERIALIZATION, StepMaterializationData(event)
    else:
        kind, data = dg.DagsterEventType.ASSET_CHECK_EVALUATION, event
    stored = dg.DagsterEvent(kind.value, context.run.job_name, step_key=_STREAM_STEP, event_specific_data=data)
    context.instance.report_dagster_event(stored, context.run.run_id)


def _check_results(
    context: Context, fleet: Fleet, project: "Project", committed: set[str], least_per_second: float = 0.0
) -> Iterator[dg.AssetCheckEvaluation | None]:
    """Yield new check results for ever. The UI hides one at the table's next commit, unless one run gave both.

    So each run must give them all again. Those that only say once more that all is well keep to a budget.
    """
    shown: dict[tuple[str, str], datetime] = {}  # by table and check
    repeats = EventBudget[tuple[str, str, "CheckResult"]](least_per_second=least_per_second)

    def key(table: str, check: str) -> dg.AssetCheckKey:
        return dg.AssetCheckKey(fleet.key(table), check)

    for number in itertools.count(1):
        due = time.monotonic() + checks.seconds_between_sweeps(fleet)
        while time.monotonic() < due:
            for *_, (table, name, verdict) in repeats.due():
                if shown.get((table, name)) == verdict.since:  # or else a later result has overtaken it
                    yield checks.evaluation(key(table, name), verdict)
            yield None
        if number % _ROUNDS_BETWEEN_AUDITS == 0:  # a sensor's slow tick, or a check run by hand, may have come later
            given = {key(*each): each for each in shown if each not in repeats}
            for superseded in checks.superseded_checks(context.instance, context.run.run_id, list(given)):
                del shown[given[superseded]]
        with suppress(LakewrightError):
            for table, status in project.monitor.latest(committed).items():
                for name, verdict in status.checks.items():
                    before, shown[table, name] = shown.get((table, name)), verdict.since
                    if before is None and verdict.passed:
                        repeats.add((table, name), (table, name, verdict))
                    elif before != verdict.since:
                        yield checks.evaluation(key(table, name), verdict)


def _run_in_background(
    context: Context, project: "Project", tables: Sequence[str], **options: Any
) -> Iterator["IngestEvent | None"]:
    """Yield the runner's events, or None while it has none. At the end, only the batches under way still commit."""
    waiting: queue.Queue[IngestEvent | str] = queue.Queue(_MOST_UNREPORTED)
    stop = threading.Event()

    def run() -> None:
        events = project.ingest_many(tables, stop=stop, on_step=waiting.put, **options)
        with closing(events):
            for event in events:
                waiting.put(event)

    with ThreadPoolExecutor(1) as thread:
        runner = thread.submit(run)
        try:
            while not (runner.done() and waiting.empty()):
                if isinstance(item := _next(waiting), str):
                    context.log.info(item)
                else:
                    yield item
        finally:
            stop.set()
            while not runner.done():
                _next(waiting)
        runner.result()


def _next(waiting: "queue.Queue[IngestEvent | str]") -> "IngestEvent | str | None":
    with suppress(queue.Empty):
        return waiting.get(timeout=0.05)
    return None
