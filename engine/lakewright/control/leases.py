"""Leases let a window have a table to itself, and give it back however the window ends.

A lease is held for as long as its row exists. Whoever finds an expired row deletes it before going ahead, so a holder
that was only slow keeps a lease that nobody wanted, and can never renew one that somebody has passed.

A writer and a window each commit their own row first, and look for the other's second. Whichever commits later sees
the other, so they cannot both go ahead.
"""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache, partial
from typing import NamedTuple

import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase, table_id, try_insert, warn_on_failure
from lakewright.control.heartbeat import LEASE_TIME, heartbeat
from lakewright.control.ledger import storable
from lakewright.control.models import holds, pauses, writers
from lakewright.errors import BusyError, RetryableError
from lakewright.text import printable

OnWait = Callable[[str], None]

_POLL_SECONDS = 0.25
_TABLE, _TOKEN = sa.bindparam("of_table", type_=sa.Text), sa.bindparam("with_token", type_=sa.Text)


class _Lease(NamedTuple):
    kind: sa.Table
    token: str
    holder: str
    deadline: datetime | None


# Every batch runs these two statements, and building one costs as much as running it.
@cache
def _holders(*kinds: sa.Table) -> sa.Executable:
    return sa.union_all(*(sa.select(k.c.holder, k.c.expires_at).where(k.c.table_id == _TABLE) for k in kinds))


@cache
def _removal(kind: sa.Table) -> sa.Executable:
    return kind.delete().where(kind.c.table_id == _TABLE, kind.c.token == _TOKEN)


class TableLeases:
    """A table's leases are held by any number of writers, or by one pause."""

    def __init__(
        self, database: ControlDatabase, name: str, location: str, clock: Clock, lease_time: timedelta = LEASE_TIME
    ) -> None:
        self._database, self._clock, self._lease_time = database, clock, lease_time
        self._name, self._table_id = name, table_id(location)

    def paused_by(self) -> str | None:
        """Describe what has paused the writers, if anything has: a window, or an operator."""
        return self._live_holder(pauses, holds)

    def paused_by_hand(self) -> str | None:
        return self._live_holder(holds)

    def pause_by_hand(self, holder: str, until: datetime, on_wait: OnWait) -> None:
        """Stop new writes until `resume` or that time, whether or not this process lives. Wait for those under way."""
        holder = storable(printable(holder))  # it holds the operator's reason, which logs will quote
        row = {"table_id": self._table_id, "table_name": self._name, "holder": holder, "expires_at": until}
        with self._database.transaction() as connection:
            connection.execute(holds.delete().where(holds.c.table_id == self._table_id))
            connection.execute(holds.insert().values(row))
        self._wait_until_free(writers, None, on_wait)

    def resume(self) -> bool:
        """End the pause by hand, and return whether there was one."""
        was_held = self.paused_by_hand() is not None
        self._database.execute(holds.delete().where(holds.c.table_id == self._table_id))
        return was_held

    @contextmanager
    def writing(self, activity: str, on_wait: OnWait) -> Iterator[None]:
        """Wait out a window's pause, then hold off any window until the block ends.

        A pause by hand may last for days, so it raises BusyError instead.
        """
        while True:
            with self._new_lease(writers, activity) as lease:
                with self._database.statements() as connection:
                    self._insert(connection, lease)
                    is_paused = self._holder_in(connection, pauses, holds) is not None
                if not is_paused:
                    with heartbeat(partial(self._renew, lease), self._lease_time):
                        yield
                    return
            if holder := self.paused_by_hand():
                raise BusyError(
                    f"Table {self._name!r} is paused by {holder}, so nothing was written. "
                    f"End the pause with `lakewright resume {self._name}`."
                )
            self._wait_until_free(pauses, None, on_wait)

    @contextmanager
    def paused(
        self, activity: str, deadline: datetime, on_wait: OnWait, *, waits_its_turn: bool = True
    ) -> Iterator[Callable[[], None]]:
        """Stop new writes, and wait for those under way. The pause ends with the block, or at `deadline`.

        It yields a function that raises unless the pause still holds. Call it before each commit.
        Unless it `waits_its_turn`, another pause is a BusyError at once.
        """
        with self._new_lease(pauses, activity, deadline) as lease:
            while not self._try_acquire(lease):
                if not waits_its_turn and (holder := self._live_holder(pauses)):
                    raise BusyError(f"Table {self._name!r} is in use by {holder}, so no service was run on it.")
                self._wait_until_free(pauses, deadline, on_wait)
            with heartbeat(partial(self._renew, lease), self._lease_time):
                self._wait_until_free(writers, deadline, on_wait)
                yield lambda: self._check_still_held(lease, deadline)

    @contextmanager
    def _new_lease(self, kind: sa.Table, activity: str, deadline: datetime | None = None) -> Iterator[_Lease]:
        """Yield a lease to acquire in the block, and delete it afterwards, so that no interrupt falls between."""
        holder, token = f"{activity} (process {os.getpid()} on {socket.gethostname()})", self._clock.new_id().hex
        try:
            yield _Lease(kind, token, holder, deadline)
        finally:
            # The work's own outcome matters more, and the lease expires anyway.
            with warn_on_failure(f"A lease of table {self._name!r} was left to expire."):
                self._database.execute(_removal(kind), of_table=self._table_id, with_token=token)

    def _wait_until_free(self, kind: sa.Table, deadline: datetime | None, on_wait: OnWait) -> None:
        announced = None
        while holder := self._live_holder(kind):
            if deadline and self._clock.now() >= deadline:
                raise BusyError(
                    f"Table {self._name!r} was still in use by {holder} when the window ended. No service was run. "
                    "Run the window again, or give it a longer `duration`."
                )
            if holder != announced:
                on_wait(f"Waiting for {holder}")
                announced = holder
            self._clock.sleep(_POLL_SECONDS)

    def _check_still_held(self, lease: _Lease, deadline: datetime) -> None:
        if self._clock.now() >= deadline:
            raise RetryableError(
                f"The window ended before its work on table {self._name!r} did, and the writers are back. No row is "
                "lost, and the next run takes the work up again. If this recurs, give the window a longer `duration`."
            )
        if not self._renew(lease):
            raise RetryableError(
                f"The pause of table {self._name!r} expired while this process was stalled or cut off from the control "
                "database, and the writers are back. No row is lost. Run the window again."
            )

    def _live_holder(self, *kinds: sa.Table) -> str | None:
        with self._database.statements() as connection:
            return self._holder_in(connection, *kinds)

    def _holder_in(self, connection: sa.Connection, *kinds: sa.Table) -> str | None:
        """Describe who holds such a lease. Every batch asks, so it is one query, and writes only if one expired."""
        now, query = self._clock.now(), partial(connection.execute, _holders(*kinds), {"of_table": self._table_id})
        rows = query().all()
        if any(row.expires_at <= now for row in rows):
            for kind in kinds:
                connection.execute(kind.delete().where(kind.c.table_id == self._table_id, kind.c.expires_at <= now))
            rows = query().all()
        return min((row.holder for row in rows), default=None)

    def _try_acquire(self, lease: _Lease) -> bool:
        with self._database.statements() as connection:
            return self._insert(connection, lease)

    def _insert(self, connection: sa.Connection, lease: _Lease) -> bool:
        row = {"table_id": self._table_id, "token": lease.token, "table_name": self._name, "holder": lease.holder}
        return try_insert(connection, lease.kind, **row, expires_at=self._expiry(lease))

    def _renew(self, lease: _Lease) -> bool:
        its_row = lease.kind.c.table_id == self._table_id, lease.kind.c.token == lease.token
        return self._database.execute(lease.kind.update().where(*its_row).values(expires_at=self._expiry(lease))) == 1

    def _expiry(self, lease: _Lease) -> datetime:
        expiry = self._clock.now() + self._lease_time
        return min(expiry, lease.deadline or expiry)
