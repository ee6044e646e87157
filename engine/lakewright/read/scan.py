"""A planned read of a table, and the checks on what was asked for."""

import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal, get_args

import pyarrow as pa

from lakewright.errors import ConfigError
from lakewright.execution.threads import Executor
from lakewright.format.instants import format_time, parse_time
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import with_meta_columns
from lakewright.snapshot.snapshot import Snapshot

View = Literal["snapshot", "read_optimized"]


class Scan:
    """Rows of one moment of a table, in no particular order. It can be read again, and gives the same rows."""

    def __init__(
        self,
        snapshot: Snapshot,
        executor: Executor,
        view: View,
        as_of: str | datetime | None,
        columns: Sequence[str] | None,
        partitions: Sequence[str] | None,
    ) -> None:
        if view not in get_args(View):
            raise ConfigError(f"There is no view {view!r}. Choose one of: {', '.join(get_args(View))}.")
        if as_of is not None:
            snapshot = snapshot.as_of(instant_time(as_of))
        if partitions is not None:
            snapshot = snapshot.within([_checked_partition(path, snapshot) for path in _listed(partitions)])
        self.schema: pa.Schema = snapshot.schema if columns is None else _project(snapshot, _listed(columns))
        self._snapshot = snapshot
        self._executor = executor
        self._slices = snapshot.file_slices
        if view == "read_optimized":
            self._slices = [replace(file_slice, logs=()) for file_slice in self._slices if file_slice.base]

    def to_reader(self) -> pa.RecordBatchReader:
        """Stream the rows. Memory follows the file slices being read, not the table."""
        return pa.RecordBatchReader.from_batches(self.schema, self._batches())

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches(self._batches(), self.schema)

    def count(self) -> int:
        return sum(rows.num_rows for rows in self._rows(self._snapshot.contract.key[:1]))

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_reader().__arrow_c_stream__(requested_schema)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        for rows in self._rows(self.schema.names):
            yield from pa.Table.from_arrays(rows.select(self.schema.names).columns, schema=self.schema).to_batches()

    def _rows(self, columns: Sequence[str]) -> Generator[pa.Table, None, None]:
        reader = SliceReader.of(self._snapshot, columns)
        return self._executor.interleave(map(reader.rows, self._slices))


def instant_time(moment: str | datetime) -> str:
    """An instant time from an instant time, a datetime with a zone, or ISO text (UTC unless it has an offset)."""
    try:
        if isinstance(moment, datetime):
            if moment.tzinfo is None:
                raise ConfigError(f"The time {moment} has no zone. Give it one, such as tzinfo=UTC.")
            return format_time(moment)
        if re.fullmatch(r"\d{14}|\d{17}", moment):
            return format_time(parse_time(moment))
        parsed = datetime.fromisoformat(moment)
        return format_time(parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC))
    except (TypeError, ValueError, OverflowError):
        raise ConfigError(
            f"{moment!r} is not a time. Give an instant time such as '20260301100000000', "
            "or a time such as '2026-03-01T10:00:00Z'."
        ) from None


def _listed(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _project(snapshot: Snapshot, columns: list[str]) -> pa.Schema:
    stored = with_meta_columns(snapshot.schema)
    choices = f"Choose from: {', '.join(snapshot.schema.names)}."
    if unknown := [name for name in columns if name not in stored.names]:
        raise ConfigError(f"The table has no column {unknown[0]!r}. {choices}")
    if not columns or len(set(columns)) < len(columns):
        raise ConfigError(f"Name at least one column, and each only once. {choices}")
    return pa.schema(stored.field(name) for name in columns)


def _checked_partition(path: str, snapshot: Snapshot) -> str:
    """A partition that does not exist has no rows, but one that cannot exist is a mistake."""
    columns = snapshot.contract.partition_by
    path = path.strip("/")
    named = tuple(folder.partition("=")[0] for folder in path.split("/") if "=" in folder)
    if not columns and path:
        raise ConfigError(f"The table has no partitions, so none is called {path!r}. Leave `partitions` out.")
    if columns and (len(named) != path.count("/") + 1 or named != columns[: len(named)]):
        example = "/".join(f"{name}=VALUE" for name in columns)
        raise ConfigError(f"{path!r} is not a partition path of this table. Write it as {example!r}.")
    return path
