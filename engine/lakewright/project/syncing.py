"""A table's catalog is synced after its commits, on request, and again after a failure."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

from lakewright.catalog.changes import SyncMark
from lakewright.catalog.sync import SyncReport, catalog_of, check_access, sync
from lakewright.config.project import TableConfig
from lakewright.control.database import ControlDatabase
from lakewright.control.leases import OnWait
from lakewright.control.syncs import SyncClaim, TableSyncs
from lakewright.errors import LakewrightError
from lakewright.ingest.sink import TableSink
from lakewright.ingest.tables import storage_of
from lakewright.monitoring.formatting import cause_of
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import get_logger

_POLL_SECONDS = 0.25
_MOST_ROUNDS = 3

_log = get_logger(__name__)


def catalog_problems(config: TableConfig, exists: bool) -> list[str]:
    """Check, without writing, whether the catalog answers, and the table's names are free."""
    try:
        if config.catalog:
            check_access(config, Snapshot.load(storage_of(config)) if exists else None)
    except LakewrightError as error:
        return [str(error)]
    return []


class TableCatalog:
    def __init__(self, sink: TableSink, database: ControlDatabase) -> None:
        self._sink, self._config, self._clock = sink, sink.config, sink.clock
        self._syncs = TableSyncs(database, sink.config, sink.clock)

    def sync(self, on_wait: OnWait, *, dry_run: bool, compare: bool) -> SyncReport:
        """Sync with no time limit. `compare` looks at all of the table and the catalog, whatever the last sync saw."""
        catalog_of(self._config)
        snapshot = Snapshot.load(self._sink.storage)  # A table that does not exist is no failure of its catalog.
        if dry_run:
            return sync(self._config, snapshot, dry_run=True)[0]
        if not (report := self._sync(None, compare)):
            on_wait("Waiting for another sync")
        while not report:
            self._clock.sleep(_POLL_SECONDS)
            report = self._sync(None, compare)
        return report

    def retry(self) -> None:
        """Repeat a failed sync, even though the table may have nothing to commit, and never raise."""
        self.after_commit(only_if_failed=True)

    def is_due(self, last_commit: str | None) -> bool:
        state, now = self._syncs.state(), self._clock.now()
        is_behind = state.error is not None or state.needs_comparing(now) or not state.has_seen(last_commit)
        return not state.is_backing_off(now) and is_behind

    def after_commit(self, only_if_failed: bool = False) -> None:
        """Sync, and never raise: the commit stands, and a failure is recorded for the check and the next try."""
        if (catalog := self._config.catalog) is None:
            return
        try:
            state = self._syncs.state()
            if state.is_backing_off(self._clock.now()):
                return
            if not only_if_failed or ((state.error or not state.mark) and self._sink.open()):
                self._sync(catalog.timeout, compare=False)
        except Exception as error:
            cause = cause_of(error)
            _log.warning("The catalog of table %r is behind, and is tried again. %s", self._config.name, cause)

    def _sync(self, limit: timedelta | None, compare: bool) -> SyncReport | None:
        """Sync again while others ask for it meanwhile. Return None if another process is syncing."""
        first = None
        for _ in range(_MOST_ROUNDS):
            with self._syncs.claim() as claim:
                if claim is None:
                    break
                report = self._sync_once(claim, limit, compare and first is None)
            first = first or report
            if not claim.asked_again:
                break
        return first

    def _sync_once(self, claim: SyncClaim, limit: timedelta | None, compare: bool) -> SyncReport:
        state, now = claim.state, self._clock.now()
        # The daily comparison is not for a writer to wait for: on a large table it would never end in time.
        claim.compared = compare or state.mark is None or (limit is None and state.needs_comparing(now))
        last = SyncMark.of(state.mark) if state.mark and not claim.compared else None
        if last and state.needs_verifying(now):
            last = replace(last, entries="")
        # Loaded under the claim, so that no sync follows one that saw a later timeline.
        snapshot, forget_mark = Snapshot.load(self._sink.storage), partial(setattr, claim, "mark", None)
        report, mark = sync(self._config, snapshot, last, limit, on_rebuild=forget_mark)
        claim.mark = mark.to_json()
        return report
