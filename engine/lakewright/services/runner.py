"""The runner runs a table's services by their names: one on request, or all that are due."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields, replace
from typing import Any

from lakewright.config.services import automatic_services, find_service
from lakewright.context import TableContext
from lakewright.errors import ConfigError
from lakewright.services.health import Need, due_services
from lakewright.services.retention import Retention
from lakewright.services.savepoints import Savepoint, list_savepoints
from lakewright.services.service import Service, service_class
from lakewright.services.state import TableState
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import printable

ON_REQUEST = "on request"


@dataclass(frozen=True, slots=True)
class ServiceResult:
    """This says why a service ran, or would, and with what report. `need` is set if it ran because it was due."""

    service: str
    reason: str
    report: Any
    need: Need | None = field(default=None, metadata={"json": False})

    def __str__(self) -> str:
        return printable("; ".join(service_class(self.service).describe(self.report)))

    @property
    def instant_time(self) -> str | None:
        return service_class(self.service).instant_time(self.report)

    @property
    def counts(self) -> dict[str, int]:
        """The counts are the report's numbers, and the lengths of its lists."""
        values = ((each.name, getattr(self.report, each.name)) for each in fields(self.report))
        return {name: len(v) if isinstance(v, tuple) else v for name, v in values if type(v) in (int, tuple)}


@dataclass(frozen=True)
class ServiceRunner:
    """A runner serves one table under one retention. It never pauses the writers."""

    context: TableContext
    retention: Retention = field(default_factory=Retention)

    def run(self, service: str, reason: str = ON_REQUEST, *, dry_run: bool = False, **options: Any) -> ServiceResult:
        """Run a service. The options are the arguments of its method in `table.maintenance`."""
        instance = service_class(service)(self.context, retention=self.retention, **options)
        return ServiceResult(service, reason, instance.plan()) if dry_run else self._execute(service, reason, instance)

    def auto(self, services: Collection[str] | None = None, *, dry_run: bool = False) -> list[ServiceResult]:
        """Run those of these services, or of all, that are due. What is due is asked again after each."""
        known = automatic_services()
        entries = known if services is None else [find_service(name, known) for name in services]
        remaining, results = {entry.name for entry in entries}, []
        needs = due_services(self.state())
        while need := next((need for need in needs if need.service in remaining), None):
            remaining.remove(need.service)
            results.append(replace(self.run(need.service, need.reason, dry_run=dry_run, due_only=True), need=need))
            if remaining and not dry_run and need.service != known[-1].name:
                needs = due_services(self.state())
        return results

    def restore(self, to: str | None, confirm: Callable[[ServiceResult], bool]) -> ServiceResult:
        """Restore to a commit, by default the latest savepoint's. Unless `confirm` agrees, return the dry run."""
        if to is None:
            if not (savepoints := self.savepoints()):
                raise ConfigError(
                    f"{self.context.storage.location} has no savepoint. Name the commit to restore it to: "
                    "`lakewright timeline` lists them."
                )
            to = savepoints[-1].commit
        preview = self.run("restore", dry_run=True, to=to)
        return self.run("restore", to=preview.report.to, agreed=preview.report) if confirm(preview) else preview

    def savepoints(self) -> list[Savepoint]:
        return list_savepoints(Snapshot.load(self.context.storage).timeline)

    def state(self) -> TableState:
        context = self.context
        return TableState(Snapshot.load(context.storage), context.policy, self.retention, context.clock.now())

    def _execute(self, name: str, reason: str, service: Service[Any]) -> ServiceResult:
        return ServiceResult(name, reason, service.execute())
