"""A service that the product does not have, to show what adding one takes. It deletes a table's `*.tmp` files."""

from dataclasses import dataclass

from lakewright.services.service import Due, Service


@dataclass(frozen=True)
class SweepReport:
    dry_run: bool
    files: int


@dataclass(kw_only=True)
class Sweep(Service[SweepReport]):
    at_most: int | None = None

    @classmethod
    def due(cls, state, taken):
        files = len(temporary_files(state.snapshot.storage))
        return Due("temporary files lie about", benefit=files, files=files) if files else None

    def plan(self):
        return SweepReport(True, len(temporary_files(self.context.storage)[: self.at_most]))

    def execute(self):
        names = temporary_files(self.context.storage)[: self.at_most]
        self.context.storage.delete_all(names)
        return SweepReport(False, len(names))

    @classmethod
    def describe(cls, report):
        return [f"{'would sweep' if report.dry_run else 'swept'} {report.files}"]


def temporary_files(storage):
    return sorted(entry.name for entry in storage.list("") if entry.name.endswith(".tmp"))
