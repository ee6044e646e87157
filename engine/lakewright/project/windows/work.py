"""The planner must know each table's pending work, how long that has waited, and its earlier runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from lakewright.config.services import find_service
from lakewright.config.upkeep import WindowConfig
from lakewright.project.managed import ManagedTable
from lakewright.project.windows.planner import Measurement, Work
from lakewright.services.health import measure_health
from lakewright.services.runner import ServiceRunner
from lakewright.services.service import BENEFIT_PER_FILE, service_class

_RUNS_MEASURED = 10
_BENEFIT_OF_A_SAVEPOINT = 2**40  # It is there to come before the rest.


@dataclass(frozen=True, slots=True)
class PendingWork:
    work: tuple[Work, ...] = ()
    measurements: tuple[Measurement, ...] = ()
    no_longer_needed: tuple[str, ...] = ()  # services that earlier windows put off


def find_pending_work(
    managed: ManagedTable, services: ServiceRunner | None, window: WindowConfig, has_history: bool
) -> PendingWork:
    """`services` is None for a table that does not exist yet. Without history the control database is not opened."""
    work = list(_find_work(managed.config.name, services, window)) if services else []
    if not has_history:
        return PendingWork(tuple(work))
    waits, names = managed.deferrals.by_service(), [each.service for each in work]
    return PendingWork(
        tuple(replace(each, wait=waits.get(each.service)) for each in work),
        tuple(_measurements(managed, names)),
        tuple(name for name in waits if name not in names and name in window.service_order),
    )


def named_work(table: str, service: str, window: WindowConfig, size: int = 0, files: int = 0) -> Work:
    """Describe a service that the window names. It takes all that it can, and each file counts as its benefit."""
    reason = f"window {window.name!r} names it"
    return Work(table, service, reason, size, files, BENEFIT_PER_FILE * files, due_only=False)


def _find_work(table: str, services: ServiceRunner, window: WindowConfig) -> Iterator[Work]:
    for name in dict.fromkeys(window.services):
        if name == "auto":
            health = measure_health(services.state())
            needs = (need for need in (*health.needs, *health.later_needs) if need.service not in window.services)
            yield from (Work(table, n.service, n.reason, n.bytes, n.files, n.benefit) for n in needs)
        elif name == "savepoint":
            if measure_health(services.state()).file_groups and not services.run(name, dry_run=True).report.existed:
                yield replace(named_work(table, name, window), benefit=_BENEFIT_OF_A_SAVEPOINT)
        else:
            size, files = service_class(name).workload(services.run(name, dry_run=True).counts)
            if files:
                yield named_work(table, name, window, size, files)


def _measurements(managed: ManagedTable, services: Sequence[str]) -> Iterator[Measurement]:
    for service in services:
        for run in managed.ledger.runs(_RUNS_MEASURED, [find_service(service).ledger_kind]):
            size, files = service_class(service).workload(run.counts)
            # A compaction that was only scheduled reports its slices, and has read none.
            did_work = run.counts.get("bytes_written", files)
            if run.outcome == "succeeded" and run.ended_at and did_work:
                yield Measurement(run.table, service, size, files, (run.ended_at - run.started_at).total_seconds())
