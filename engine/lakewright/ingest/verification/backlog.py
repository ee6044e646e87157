"""A difference is drift only if it outlasts the changes that were on their way. This module waits for those."""

from collections.abc import Callable
from contextlib import closing
from datetime import timedelta

from lakewright.clock import Clock
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import LakewrightError
from lakewright.ingest.subscriptions import current_subscription
from lakewright.sources.registry import open_source
from lakewright.table import Table

# By default DMS writes a file once a minute, and Debezium sends a change within a second.
_DMS_DELAY, _TOPIC_DELAY = timedelta(minutes=2), timedelta(seconds=10)
_LONGEST_WAIT_SECONDS, _POLL_SECONDS = 600, 2.0


def source_delay(config: TableConfig) -> timedelta:
    """Return how long a change may take from the database to the table's sources."""
    sources = config.sources.values()
    usual = (_TOPIC_DELAY if each.kafka else _DMS_DELAY if each.format == "dms" else timedelta(0) for each in sources)
    return config.source_delay or max(usual, default=timedelta(0))


def await_backlog(config: TableConfig, table: Table, clock: Clock) -> dict[str, int | None]:
    """Wait while another process takes the input that there is now. Return what is left, by source."""
    left = {name: _await_source(config, source, table, clock) for name, source in config.sources.items()}
    return {name: count for name, count in left.items() if count != 0}


def _await_source(config: TableConfig, settings: SourceConfig, table: Table, clock: Clock) -> int | None:
    try:
        with closing(open_source(settings)) as source:
            backlog = source.backlog()

            def look() -> tuple[str | None, int | None]:
                subscription = current_subscription(config, settings, table)
                return subscription.checkpoint, backlog(subscription)

            return _poll(look, 3 * config.commit_interval.total_seconds(), clock)
    except LakewrightError:  # The differences are still worth reporting, and the check `reachable` names this cause.
        return None


def _poll(look: Callable[[], tuple[str | None, int | None]], patience: float, clock: Clock) -> int | None:
    """Look until nothing is left, or until the checkpoint has stood still for `patience`."""
    (checkpoint, left), began = look(), clock.elapsed()
    moved = began
    while left and clock.elapsed() < min(moved + patience, began + max(patience, _LONGEST_WAIT_SECONDS)):
        clock.sleep(min(_POLL_SECONDS, patience / 6))
        before, (checkpoint, left) = checkpoint, look()
        moved = moved if checkpoint == before else clock.elapsed()
    return left
