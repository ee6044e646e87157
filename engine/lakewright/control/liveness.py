"""Each Dagster run keeps a heartbeat, since after a host's crash Dagster shows its runs as started for ever."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase
from lakewright.control.heartbeat import LEASE_TIME, heartbeat
from lakewright.control.models import presence
from lakewright.errors import StorageError
from lakewright.text import get_logger

_log = get_logger(__name__)


@contextmanager
def showing_alive(database: ControlDatabase, run_id: str, clock: Clock) -> Iterator[None]:
    """Show the run as alive until the block ends, or this process does."""
    token = clock.new_id().hex
    its_row = presence.c.token == token
    insert = presence.insert().values(token=token, dagster_run_id=run_id)

    def renew() -> None:
        now = clock.now()
        with database.transaction() as connection:
            connection.execute(presence.delete().where(its_row | (presence.c.expires_at <= now)))
            connection.execute(insert.values(expires_at=now + LEASE_TIME))

    renew()
    try:
        with heartbeat(renew, LEASE_TIME):
            yield
    finally:
        try:
            database.execute(presence.delete().where(its_row))
        except StorageError as error:
            _log.warning("The end of run %s was not recorded. %s", run_id, error)


def live_runs(database: ControlDatabase, clock: Clock) -> set[str]:
    with database.transaction() as connection:
        return set(connection.scalars(sa.select(presence.c.dagster_run_id).where(presence.c.expires_at > clock.now())))
