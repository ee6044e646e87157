"""Queued alerts are sent from here. Each destination has its own queue, its own retries, and one sender at a time."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import NamedTuple

import sqlalchemy as sa

from lakewright.config.alerts import AlertsConfig
from lakewright.control.models import destinations, notices
from lakewright.errors import ConfigError, RetryableError
from lakewright.monitoring.destination import SEND_SECONDS, Destination
from lakewright.monitoring.messages import compose
from lakewright.monitoring.status import Alert, AlertKind
from lakewright.monitoring.store import ALERT, MonitorStore
from lakewright.text import get_logger

_FIRST_RETRY_WAIT, _MAX_RETRY_WAIT = timedelta(seconds=5), timedelta(minutes=5)
_NOTICE_RETENTION = timedelta(days=7)
# Past its budget, a sender may still be on its last message. After this long it is taken for dead.
_LAST_MESSAGE_TIME = timedelta(seconds=2 * SEND_SECONDS)

_log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Delivery:
    """One round of delivery sent, and failed to send, this many messages."""

    sent: int = 0
    failed: int = 0


@dataclass(frozen=True, slots=True)
class Backlog:
    """One destination has `queued` notices still to get. It has an `error` if its last message failed."""

    number: int
    queued: int
    error: str | None


class _Notice(NamedTuple):
    id: int
    cleared: bool
    alert: Alert


def deliver(store: MonitorStore, config: AlertsConfig, targets: Sequence[Destination], budget: timedelta) -> Delivery:
    """Send to every destination at once. No message is started after `budget`."""
    with ThreadPoolExecutor(max(1, len(targets))) as threads:
        done = list(threads.map(lambda destination: _Sender(store, config, destination).run(budget), targets))
    return Delivery(sum(each.sent for each in done), sum(each.failed for each in done))


def backlogs(store: MonitorStore, targets: Sequence[Destination]) -> list[Backlog]:
    counts = sa.select(notices.c.destination, sa.func.count()).where(store.in_project(notices))
    queued = {row[0]: row[1] for row in store.database.rows(counts.group_by(notices.c.destination))}
    states = store.database.rows(destinations.select().where(store.in_project(destinations)))
    errors = {row.destination: row.error for row in states}
    return [Backlog(each.number, queued.get(each.id, 0), errors.get(each.id)) for each in targets]


class _Sender:
    def __init__(self, store: MonitorStore, config: AlertsConfig, destination: Destination) -> None:
        self._store, self._config, self._destination = store, config, destination
        self._now = store.clock.now
        self._its_row = store.in_project(destinations) & (destinations.c.destination == destination.id)
        self._update = destinations.update().where(self._its_row)
        self._its_notices = store.in_project(notices) & (notices.c.destination == destination.id)

    def run(self, budget: timedelta) -> Delivery:
        deadline = self._now() + budget
        with self._store.locked() as connection:
            state = connection.execute(destinations.select().where(self._its_row)).one()
            queue = self._pending_notices(connection) if state.free_at <= self._now() else []
            if not (groups := self._due_messages(queue, state.last_sent)):
                return Delivery()
            connection.execute(self._update.values(free_at=deadline + _LAST_MESSAGE_TIME))

        last_sent, sent, errors = dict(state.last_sent), 0, dict[AlertKind, str]()
        # A message that is always refused must not hold back those of other kinds.
        for (kind, cleared), group in groups.items():
            if kind in errors or ((sent or errors) and self._now() >= deadline):
                continue
            try:
                self._destination.send(compose([notice.alert for notice in group], cleared, self._config))
            except (ConfigError, RetryableError) as error:
                _log.warning("An alert was not delivered, and will be tried again. %s", error)
                errors[kind] = str(error)
                continue
            sent += 1
            last_sent[_message_label(kind, cleared)] = self._now().isoformat()
            with self._store.locked() as connection:
                _remove(connection, group)
                connection.execute(self._update.values(last_sent=last_sent))

        self._release(state.failures, list(errors.values()))
        return Delivery(sent, len(errors))

    def _release(self, earlier_failures: int, errors: Sequence[str]) -> None:
        """Free the destination for the next sender: at once, or after a wait that grows with each failure."""
        failures = earlier_failures + 1 if errors else 0
        wait = min(_FIRST_RETRY_WAIT * 2 ** min(failures - 1, 10), _MAX_RETRY_WAIT) if errors else timedelta(0)
        retry_state = {"free_at": self._now() + wait, "failures": failures, "error": errors[0] if errors else None}
        with self._store.locked() as connection:
            connection.execute(self._update.values(retry_state))

    def _pending_notices(self, connection: sa.Connection) -> list[_Notice]:
        """Read the queue, less any alert that cleared and began again before this destination heard of either."""
        too_old = notices.c.queued_at < self._now() - _NOTICE_RETENTION
        connection.execute(notices.delete().where(self._store.in_project(notices), too_old))
        by_key, cancelled = defaultdict[str, list[_Notice]](list), []
        for row in connection.execute(notices.select().where(self._its_notices).order_by(notices.c.id)).all():
            notice = _Notice(row.id, row.cleared, ALERT.validate_python(row.alert))
            earlier = by_key[notice.alert.key]
            if earlier and earlier[-1].cleared and not notice.cleared:
                cancelled += [earlier.pop(), notice]
            else:
                earlier.append(notice)
        _remove(connection, cancelled)
        return [notice for queued in by_key.values() for notice in queued]

    def _due_messages(
        self, queue: list[_Notice], last_sent: dict[str, str]
    ) -> dict[tuple[AlertKind, bool], list[_Notice]]:
        """Make a message for each kind that has had none for `group_for`. No alert clears before it has started."""

        def is_throttled(notice: _Notice) -> bool:
            last = last_sent.get(_message_label(notice.alert.kind, notice.cleared))
            return last is not None and self._now() - datetime.fromisoformat(last) < self._config.group_for

        unannounced = {notice.alert.key for notice in queue if not notice.cleared and is_throttled(notice)}
        groups = defaultdict(list)
        for notice in sorted(queue, key=lambda notice: (notice.cleared, notice.id)):
            if not is_throttled(notice) and notice.alert.key not in unannounced:
                groups[notice.alert.kind, notice.cleared].append(notice)
        return groups


def _message_label(kind: AlertKind, cleared: bool) -> str:
    return f"{kind} cleared" if cleared else kind


def _remove(connection: sa.Connection, done: Sequence[_Notice]) -> None:
    if done:
        connection.execute(notices.delete().where(notices.c.id == sa.bindparam("n")), [{"n": n.id} for n in done])
