"""Sends what is queued. Each destination has its own queue, its own retries, and one sender at a time."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from lakewright.config.alerts import AlertsConfig
from lakewright.control.monitoring_models import destinations, notices
from lakewright.errors import ConfigError, RetryableError
from lakewright.monitoring.destination import SEND_SECONDS, Destination
from lakewright.monitoring.messages import compose
from lakewright.monitoring.records import ALERT, Records
from lakewright.monitoring.status import Alert, Kind
from lakewright.text import get_logger

_FIRST_RETRY, _SLOWEST_RETRY = timedelta(seconds=5), timedelta(minutes=5)
_GIVEN_UP_AFTER = timedelta(days=7)
# Past its budget, a sender may still be on its last message. After this long it is taken for dead.
_LAST_MESSAGE = timedelta(seconds=2 * SEND_SECONDS)

_log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Delivery:
    """Counts of messages."""

    sent: int = 0
    failed: int = 0


@dataclass(frozen=True, slots=True)
class Backlog:
    """What one destination has yet to be told, and why its last message failed, if it did."""

    number: int
    queued: int
    error: str | None


class _Notice(NamedTuple):
    id: int
    cleared: bool
    alert: Alert


def deliver(records: Records, config: AlertsConfig, to: Sequence[Destination], budget: timedelta) -> Delivery:
    """No message is begun after `budget`."""
    with ThreadPoolExecutor(max(1, len(to))) as threads:
        done = list(threads.map(lambda destination: _Sender(records, config, destination).run(budget), to))
    return Delivery(sum(each.sent for each in done), sum(each.failed for each in done))


def backlogs(records: Records, to: Sequence[Destination]) -> list[Backlog]:
    counts = sa.select(notices.c.destination, sa.func.count()).where(records.ours(notices))
    with records.database.transaction() as connection:
        queued = {row[0]: row[1] for row in connection.execute(counts.group_by(notices.c.destination))}
        rows = connection.execute(destinations.select().where(records.ours(destinations)))
        errors = {row.destination: row.error for row in rows}
    return [Backlog(each.number, queued.get(each.id, 0), errors.get(each.id)) for each in to]


class _Sender:
    def __init__(self, records: Records, config: AlertsConfig, destination: Destination) -> None:
        self._records = records
        self._config = config
        self._destination = destination
        self._now = records.clock.now
        self._its_row = records.ours(destinations) & (destinations.c.destination == destination.id)
        self._its_notices = records.ours(notices) & (notices.c.destination == destination.id)

    def run(self, budget: timedelta) -> Delivery:
        stop = self._now() + budget
        with self._records.turn() as connection:
            state = connection.execute(destinations.select().where(self._its_row)).one()
            queue = self._queue(connection) if state.free_at <= self._now() else []
            if not (groups := self._due(queue, state.last_sent)):
                return Delivery()
            connection.execute(destinations.update().where(self._its_row).values(free_at=stop + _LAST_MESSAGE))

        last_sent, sent, errors = dict(state.last_sent), 0, dict[Kind, str]()
        # A message that is always refused must not hold back those of other kinds.
        for (kind, cleared), group in groups.items():
            if kind in errors or ((sent or errors) and self._now() >= stop):
                continue
            try:
                self._destination.send(compose([notice.alert for notice in group], cleared, self._config))
            except (ConfigError, RetryableError) as error:
                _log.warning("An alert was not delivered, and will be tried again. %s", error)
                errors[kind] = str(error)
                continue
            sent += 1
            last_sent[_label(kind, cleared)] = self._now().isoformat()
            with self._records.turn() as connection:
                _remove(connection, group)
                connection.execute(destinations.update().where(self._its_row).values(last_sent=last_sent))

        failures = state.failures + 1 if errors else 0
        wait = min(_FIRST_RETRY * 2 ** min(failures - 1, 10), _SLOWEST_RETRY) if errors else timedelta(0)
        outcome = {"free_at": self._now() + wait, "failures": failures, "error": next(iter(errors.values()), None)}
        with self._records.turn() as connection:
            connection.execute(destinations.update().where(self._its_row).values(outcome))
        return Delivery(sent, len(errors))

    def _queue(self, connection: sa.Connection) -> list[_Notice]:
        """An alert that cleared and began again before anyone heard is, to this destination, still open."""
        too_old = notices.c.queued_at < self._now() - _GIVEN_UP_AFTER
        connection.execute(notices.delete().where(self._records.ours(notices), too_old))
        by_key, moot = defaultdict[str, list[_Notice]](list), []
        for row in connection.execute(notices.select().where(self._its_notices).order_by(notices.c.id)).all():
            notice = _Notice(row.id, row.cleared, ALERT.validate_python(row.alert))
            earlier = by_key[notice.alert.key]
            if earlier and earlier[-1].cleared and not notice.cleared:
                moot += [earlier.pop(), notice]
            else:
                earlier.append(notice)
        _remove(connection, moot)
        return [notice for queued in by_key.values() for notice in queued]

    def _due(self, queue: list[_Notice], last_sent: dict[str, str]) -> dict[tuple[Kind, bool], list[_Notice]]:
        """A message for each kind that has had none for `group_for`. No alert clears before it has started."""

        def is_held(notice: _Notice) -> bool:
            last = last_sent.get(_label(notice.alert.kind, notice.cleared))
            return last is not None and self._now() - datetime.fromisoformat(last) < self._config.group_for

        unheard = {notice.alert.key for notice in queue if not notice.cleared and is_held(notice)}
        groups = defaultdict(list)
        for notice in sorted(queue, key=lambda notice: (notice.cleared, notice.id)):
            if not is_held(notice) and notice.alert.key not in unheard:
                groups[notice.alert.kind, notice.cleared].append(notice)
        return groups


def _label(kind: Kind, cleared: bool) -> str:
    return f"{kind} cleared" if cleared else kind


def _remove(connection: sa.Connection, done: Sequence[_Notice]) -> None:
    if done:
        connection.execute(notices.delete().where(notices.c.id == sa.bindparam("n")), [{"n": n.id} for n in done])
