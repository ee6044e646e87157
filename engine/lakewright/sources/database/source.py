"""The database source loads one table, in chunks that are ranges of its key.

    checkpoint  {"version": 1, "plan": "chunks-<id>.json", "chunks": 40, "done": [[1, 17], [20, 20]]}
    plan        {"key": ["id"], "bounds": [[1000], [2000], ...]}       each bound is the last key of its chunk

The first commit fixes the plan. The first and last ranges are open, so every key is in exactly one chunk, whatever is
inserted later, and a chunk's id is only its number.
"""

import json
import math
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import pyarrow as pa

from lakewright.config.database_url import database_url
from lakewright.config.source import SourceConfig
from lakewright.errors import ConfigError, CorruptTableError, UnsupportedTableError
from lakewright.sources.database.generic import GenericTable
from lakewright.sources.database.mysql import MysqlTable
from lakewright.sources.database.reader import Bound, DatabaseTable, KeyRange
from lakewright.sources.rows import Part, Rejected
from lakewright.sources.source import ChangeBatch, Checkpoint, PartSplit, Source, Subscription

_VERSION = 1


class _Plan(NamedTuple):
    name: str
    key: list[str]
    bounds: list[Bound]
    is_stored: bool
    began: int | None  # no row was read before this time, in epoch milliseconds; None if any chunk was skipped

    @property
    def numbers(self) -> range:
        return range(1, len(self.bounds) + 2)

    def checkpoint(self, done: Collection[int]) -> Checkpoint:
        state = {"version": _VERSION, "plan": self.name, "chunks": len(self.numbers), "done": _runs(done)}
        text = json.dumps(state | ({"began": self.began} if self.began else {}))
        content = json.dumps({"key": self.key, "bounds": self.bounds}).encode()
        return Checkpoint(text, {} if self.is_stored else {self.name: content})


class DatabaseSource(Source):
    """No connection outlives its query, and nothing is ever written to the database."""

    _proposed_plan: _Plan | None = None
    _opened: DatabaseTable | None = None

    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        only = subscription.chunks
        if unknown := [chunk for chunk in only or () if not re.fullmatch(r"chunk-\d{5,}", chunk)]:
            raise ConfigError(f"{min(unknown)!r} is not one of its chunks, which are named as {_chunk_id(1)} is.")
        stored, done = self._progress(subscription)
        plan = stored or self._propose_plan(subscription)
        wanted = (n for n in plan.numbers if n not in done and (only is None or _chunk_id(n) in only))
        if (number := next(wanted, None)) is None:
            return None
        above, up_to = [None, *plan.bounds, None][number - 1 : number + 1]
        self._database(subscription).check_log()
        batch = self._batch(subscription, _chunk_id(number), KeyRange(plan.key, above, up_to))
        return replace(batch, checkpoint=plan.checkpoint(done | {number}), chunks=(_chunk_id(number),))

    def whole_table(self, subscription: Subscription) -> ChangeBatch:
        """Return every row, as one query sees them."""
        return self._batch(subscription, "the database", KeyRange([], None, None))

    def schema(self, subscription: Subscription) -> pa.Schema:
        """Return the columns as the database names and declares them."""
        return self._database(subscription).schema

    def json_columns(self, subscription: Subscription) -> list[str]:
        """List the columns of JSON whose spaces mean nothing, and depend on who printed it."""
        return self._database(subscription).json_columns

    def sample(self, subscription: Subscription) -> Iterator[ChangeBatch]:
        """The database declares its types, so no row is read."""
        yield self._batch(subscription, "the database", None)

    def replay(self, subscription: Subscription, rejected: Sequence[Rejected]) -> ChangeBatch:
        return replace(self.whole_table(subscription), splits=[])

    def chunks(self, subscription: Subscription) -> list[str]:
        """Before the first commit the chunks are estimated from the row count. One that the plan lacks is empty."""
        if plan := self._progress(subscription)[0]:
            return list(map(_chunk_id, plan.numbers))
        database = self._database(subscription)
        can_split = database.chunking_key(subscription.roles.key)
        count = math.ceil(database.estimated_rows() / database.settings.chunk_rows) if can_split else 1
        return list(map(_chunk_id, range(1, max(1, count) + 1)))

    def lag(self, subscription: Subscription) -> int:
        return len(self.chunks(subscription)) - len(self._progress(subscription)[1])

    def describe(self, subscription: Subscription) -> dict[str, object]:
        plan, done = self._progress(subscription)
        return {"chunks_loaded": len(done), "chunks": len(plan.numbers) if plan else None}

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        plan = (self._progress(subscription)[0] or self._propose_plan(subscription))._replace(began=None)
        return plan.checkpoint(plan.numbers[: self.chunks_before(list(map(_chunk_id, plan.numbers)), to)])

    def refresh(self) -> None:
        self._opened = None

    def _database(self, subscription: Subscription) -> DatabaseTable:
        if self._opened is None or self._opened.topics != subscription.topics:
            self._opened = _open_table(self.config, subscription.topics)
        return self._opened

    def _batch(self, subscription: Subscription, name: str, keys: KeyRange | None) -> ChangeBatch:
        database = self._database(subscription)
        split = PartSplit(Part(name, lambda known, workspace: database.open(keys, known)))
        return ChangeBatch(database.settings.table, [split], is_load=True, column_types=database.declared_types)

    def _propose_plan(self, subscription: Subscription) -> _Plan:
        if self._proposed_plan is None:
            database = self._database(subscription)
            key = database.chunking_key(subscription.roles.key)
            bounds = database.bounds(key, database.settings.chunk_rows)
            name, now = f"chunks-{self.context.clock.new_id().hex}.json", self.context.clock.now().timestamp()
            self._proposed_plan = _Plan(name, key, bounds, is_stored=False, began=int(now * 1000))
        return self._proposed_plan

    def _progress(self, subscription: Subscription) -> tuple[_Plan | None, set[int]]:
        """Return the stored plan, and the numbers of the chunks that were loaded."""
        if subscription.checkpoint is None:
            return None, set()
        try:
            state = json.loads(subscription.checkpoint)
            if state["version"] != _VERSION:
                raise UnsupportedTableError(f"A later release wrote the checkpoint of {self.name!r}. Upgrade.")
            plan = json.loads(subscription.read_side_file(state["plan"]))
            done = {number for first, last in state["done"] for number in range(first, last + 1)}
            return _Plan(state["plan"], plan["key"], plan["bounds"], is_stored=True, began=state.get("began")), done
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptTableError(
                f"The checkpoint of {self.name!r} is not one of a database: the table was loaded from something else. "
                "To compare it with this database, name that under `verify` instead."
            ) from error


def _open_table(config: SourceConfig, topics: frozenset[str]) -> DatabaseTable:
    assert config.database
    url = database_url(config.database.url.get_secret_value(), config.folder, "url")
    if url.get_backend_name() == "postgresql":
        from lakewright.sources.database.postgres import PostgresTable  # needs the `postgres` extra

        return PostgresTable(config, url, topics)
    return (MysqlTable if url.get_backend_name() in ("mysql", "mariadb") else GenericTable)(config, url, topics)


def _chunk_id(number: int) -> str:
    return f"chunk-{number:05}"


def _runs(numbers: Collection[int]) -> list[tuple[int, int]]:
    firsts, lasts = (sorted(number for number in numbers if number + step not in numbers) for step in (-1, 1))
    return list(zip(firsts, lasts, strict=True))
