"""Each Dagster run keeps a heartbeat, since after a host's crash Dagster shows its runs as started for ever."""

from collections.abc import Iterator
from contextlib import contextmanager

from lakewright.clock import Clock
from lakewright.control.database import ControlDatabase, warn_on_failure
from lakewright.control.heartbeat import LEASE_TIME, heartbeat
from lakewright.control.models import presence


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
        with heartbeat(renew):
            yield
    finally:
        with warn_on_failure(f"The end of run {run_id} was not recorded."):
            database.execute(presence.delete().where(its_row))


def live_runs(database: ControlDatabase, clock: Clock) -> set[str]:
    return {row.dagster_run_id for row in database.rows(presence.select().where(presence.c.expires_at > clock.now()))}
