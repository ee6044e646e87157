"""The services of a project's table are entered in the run ledger, with why each ran."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lakewright.config.services import find_service
from lakewright.control.ledger import TableLedger
from lakewright.services.runner import ServiceResult, ServiceRunner
from lakewright.services.service import Service


@dataclass(frozen=True, kw_only=True)
class RecordingRunner(ServiceRunner):
    ledger: TableLedger
    after_service: Callable[[], None]

    def _execute(self, name: str, reason: str, service: Service[Any]) -> ServiceResult:
        entry = find_service(name)
        with self.ledger.record(entry.ledger_kind, reason=reason) as run:
            result = super()._execute(name, reason, service)
            run.instant, run.counts = result.instant_time, result.counts
        if entry.prunes_ledger:
            self.ledger.forget_old()
        self.after_service()
        return result
