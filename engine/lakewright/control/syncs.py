"""One process at a time syncs a table's catalog, or an older drop could undo a newer add."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.config.location import identity
from lakewright.config.project import TableConfig
from lakewright.control.database import ControlDatabase, table_id, try_insert
from lakewright.control.heartbeat import LEASE_TIME, heartbeat
from lakewright.control.ledger import storable
from lakewright.control.models import syncs
from lakewright.errors import safe_message

_FIRST_WAIT, _LONGEST_WAIT = timedelta(seconds=15), timedelta(minutes=5)
# What others did to the catalog shows only in a comparison of everything.
_COMPARED_EVERY = timedelta(days=1)


@dataclass(frozen=True, slots=True)
class SyncState:
    """The last sync left this state. With no `mark`, the next one compares everything."""

    mark: dict[str, Any] | None = None
    synced_at: datetime | None = None
    compared_at: datetime | None = None
    failures: int = 0
    failed_at: datetime | None = None
    error: str | None = None

    @property
    def problem(self) -> str | None:
        return self.error or (self.mark["unmet"] if self.mark else None)

    def is_backing_off(self, now: datetime) -> bool:
        """Tell whether to wait after repeated failures. A catalog that is down must not hold up every commit."""
        if self.failed_at is None or self.failures < 2:
            return False
        return self.failed_at <= now < self.failed_at + min(_FIRST_WAIT * 2 ** min(self.failures - 2, 9), _LONGEST_WAIT)

    def needs_comparing(self, now: datetime) -> bool:
        return self.mark is None or self.compared_at is None or now - self.compared_at >= _COMPARED_EVERY

    def needs_verifying(self, now: datetime) -> bool:
        """Tell whether to look at the catalog's entries even if no commit calls for it."""
        return self.error is not None or self.synced_at is None or self.synced_at.date() != now.date()

    def has_seen(self, commit: str | None) -> bool:
        seen = self.mark["commits"] if self.mark else None
        return seen is not None and (commit is None or commit in seen or commit < min(seen, default=""))


@dataclass(slots=True)
class SyncClaim:
    """A claim's `mark` is stored however the sync ends. `asked_again` then tells whether anyone was turned away."""

    state: SyncState
    mark: dict[str, Any] | None = None
    compared: bool = False
    asked_again: bool = False


class TableSyncs:
    def __init__(self, database: ControlDatabase, table: TableConfig, clock: Clock) -> None:
        self._database, self._clock = database, clock
        catalog = table.catalog
        target = repr(catalog and (catalog.server, catalog.database, catalog.table))
        self._key = {"table_id": table_id(identity(table.location)), "target": table_id(target)}
        self._its_row = sa.and_(*(syncs.c[name] == value for name, value in self._key.items()))

    def state(self) -> SyncState:
        rows = self._database.rows(syncs.select().where(self._its_row))
        return _state(rows[0]) if rows else SyncState()

    @contextmanager
    def claim(self) -> Iterator[SyncClaim | None]:
        """Hold the right to sync, and record how the block ends.

        Yield None if another process is syncing, which is then asked to go round again.
        """
        token = self._clock.new_id().hex
        if (state := self._take(token)) is None:
            yield None
            return
        claim, now = SyncClaim(state, state.mark), self._clock.now()
        update = syncs.update().where(self._its_row, syncs.c.token == token)
        final_values: dict[str, Any] = {}
        try:
            with heartbeat(lambda: self._database.execute(update.values(expires_at=self._clock.now() + LEASE_TIME))):
                yield claim
            final_values = {"synced_at": now, "failures": 0, "failed_at": None, "error": None}
            final_values |= {"compared_at": now} if claim.compared else {}
        except Exception as error:
            cause = storable(safe_message(error))
            final_values = {"failures": state.failures + 1, "failed_at": self._clock.now(), "error": cause}
            final_values |= {"compared_at": None} if claim.compared else {}
            raise
        finally:
            with self._database.transaction() as connection:
                connection.execute(update.values({"token": None, "mark": claim.mark} | final_values))
                claim.asked_again = bool(connection.scalar(sa.select(syncs.c.asked_again).where(self._its_row)))

    def _take(self, token: str) -> SyncState | None:
        update, now = syncs.update().where(self._its_row), self._clock.now()
        while True:
            with self._database.transaction() as connection:
                # This locks the row, so the holder either sees the request or has let go already.
                if connection.execute(update.values(asked_again=True)).rowcount:
                    row = connection.execute(syncs.select().where(self._its_row)).one()
                    if row.token and row.expires_at > now:
                        return None
                    taken = {"token": token, "expires_at": now + LEASE_TIME, "asked_again": False}
                    connection.execute(update.values(taken))
                    # A holder that died may have left the catalog in any state, so its mark is of no use.
                    return _state(row) if row.token is None else replace(_state(row), mark=None)
                try_insert(connection, syncs, **self._key, asked_again=False, failures=0)


def _state(row: Any) -> SyncState:
    return SyncState(**{field.name: getattr(row, field.name) for field in fields(SyncState)})
