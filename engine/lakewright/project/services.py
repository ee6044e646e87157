"""The services of a project's table are entered in the run ledger, with why each ran."""

from dataclasses import dataclass
from typing import Any

from lakewright.config.services import find_service
from lakewright.project.managed import ManagedTable
from lakewright.services.runner import ServiceResult, ServiceRunner
from lakewright.services.service import Service


@dataclass(frozen=True, kw_only=True)
class RecordingRunner(ServiceRunner):
    managed: ManagedTable

    def _execute(self, name: str, reason: str, service: Service[Any]) -> ServiceResult:
        entry = find_service(name)
        with self.managed.run(entry.ledger_kind, reason=reason) as run:
            result = super()._execute(name, reason, service)
            run.instant, run.counts = result.instant_time, result.counts
        if entry.prunes_ledger:
            self.managed.ledger.forget_old()
        return result
