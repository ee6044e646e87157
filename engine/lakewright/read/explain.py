"""This module gathers every stored version of one key, and says which won."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import ConfigError
from lakewright.merge.read_merger import ReadMerger
from lakewright.read.request import ReadRequest, base_only
from lakewright.read.scan import Scan
from lakewright.read.slices import SliceReader
from lakewright.read.versions import stored_versions
from lakewright.schema.keys import as_text, format_keys, from_text, key_parts
from lakewright.schema.meta import COMMIT_TIME, DELETED, RECORD_KEY
from lakewright.snapshot.files import FileSlice
from lakewright.snapshot.snapshot import Snapshot
from lakewright.text import printable

# Such a function takes record keys, and gives the path and the matching rows of each tombstone file that has any.
FindTombstones = Callable[[pa.Array], Iterable[tuple[str, pa.Table]]]
Row = dict[str, Any]
Kind = Literal["base", "log", "tombstone"]


@dataclass(frozen=True, slots=True)
class StoredVersion:
    """This is one place where a key is stored. It is `superseded` if a newer base file has replaced its slice."""

    file: str
    kind: Kind
    instant: str
    ordering: Row
    deleted: bool
    row: Row | None
    outcome: Literal["won", "lost", "superseded"]
    reason: str


@dataclass(frozen=True, slots=True)
class Explanation:
    """`versions` are oldest first. `rows` has several rows only if the table lets a key repeat across partitions."""

    key: str
    rows: tuple[Row, ...]
    versions: tuple[StoredVersion, ...]
    reason: str
    read_optimized_rows: tuple[Row, ...]
    read_optimized_reason: str

    @property
    def winner(self) -> StoredVersion | None:
        return next((version for version in reversed(self.versions) if version.outcome == "won"), None)

    def __str__(self) -> str:
        lines = [f"Key {self.key}: {self.reason}"]
        for version in self.versions:
            what = ("delete" if version.deleted else "row") + _describe_ordering(version.ordering)
            lines.append(f"  {version.instant}  {version.outcome:10}  {what}: {version.reason}")
            lines.append(f"      in {version.file}")
        lines.append(f"Read-optimized view: {self.read_optimized_reason}")
        return "\n".join(map(printable, lines))


def _describe_ordering(ordering: Row) -> str:
    values = ", ".join(f"{name}={value}" for name, value in ordering.items() if value is not None)
    return f" with {values}" if values else ""


def explain(request: ReadRequest, key: object, tombstones: FindTombstones) -> Explanation:
    snapshot = request.snapshot
    spellings, by_columns = _parse_key(key, snapshot)
    by_record_key = request.matching(pc.field(RECORD_KEY).isin(spellings))
    request = by_record_key if by_columns is None else by_record_key.matching(by_columns)
    # Key columns spare more files, but only the record key is in every version.
    reader = by_record_key.reading([*snapshot.schema.names, COMMIT_TIME])
    rows = tuple(_as_python(Scan(snapshot.schema, request.rows()).to_arrow()))
    base_rows = tuple(_as_python(Scan(snapshot.schema, request.rows(base_only)).to_arrow()))
    versions, merger = [], reader.projection.merger
    for slices, replaced_at in snapshot.stored_groups():
        for each in request.reader.prune(slices):
            versions += _versions_in(each, reader, snapshot, _why_superseded(each, slices[-1], replaced_at))
    for path, found in tombstones(spellings):
        for row in _as_python(found):
            ordering = _ordering(row, merger)
            versions.append(StoredVersion(path, "tombstone", row[COMMIT_TIME], ordering, True, None, "won", ""))
    versions.sort(key=lambda version: version.instant)
    _leave_one_winner(versions, alive=bool(rows))
    reason, base_reason = _summary(versions, len(rows), snapshot), _read_optimized_summary(versions, rows, base_rows)
    return Explanation(spellings[0].as_py(), rows, tuple(versions), reason, base_rows, base_reason)


def _parse_key(key: object, snapshot: Snapshot) -> tuple[pa.Array, pc.Expression | None]:
    """Return the record keys that `key` may be stored as, and the same as a condition on the key columns."""
    columns = snapshot.contract.key
    if not columns or not set(columns) <= set(snapshot.schema.names):
        return pa.array([str(key)]), None
    if isinstance(key, str) and len(columns) == 1 and key.startswith(f"{columns[0]}:"):
        return pa.array([key]), None
    values = _key_values(key, pa.schema(map(snapshot.schema.field, columns)))
    # Releases of Hudi disagree on whether a single key column is spelt with its name.
    forms = [False, True] if len(columns) == 1 else [True]
    spellings = [format_keys(values, columns, form, snapshot.contract.conventions.key_times)[0] for form in forms]
    equal = (pc.field(name) == values[name][0] for name in columns if not values[name].null_count)
    return pa.array(spellings), reduce(and_, equal)


def _key_values(key: object, schema: pa.Schema) -> pa.Table:
    """Return a user's key as one row of the key columns."""
    with suppress(KeyError, ValueError, TypeError, OverflowError, pa.ArrowException):
        texts = _key_texts(key, schema)
        values = pa.table({name: from_text(text, schema.field(name).type) for name, text in texts.items()})
        if not all(column.null_count for column in values.columns):
            return values
    names, example = ", ".join(schema.names), ",".join(f"{name}:VALUE" for name in schema.names)
    raise ConfigError(f"{key!r} is not a key of this table. Give a value for each of {names}, or {example!r}.")


def _key_texts(key: object, schema: pa.Schema) -> Mapping[str, pa.ChunkedArray]:
    if isinstance(key, str) and schema.types != [pa.string()]:
        return key_parts(pa.chunked_array([[key]]), schema.names)
    if isinstance(key, Mapping):
        key = [key[name] for name in schema.names]
    values = zip(schema, key if isinstance(key, list | tuple) else [key], strict=True)
    return {column.name: as_text(pa.chunked_array([pa.array([value]).cast(column.type)])) for column, value in values}


def _as_python(rows: pa.Table) -> list[Row]:
    """Convert rows to Python's values. A time beyond Python's years becomes text."""

    def value(scalar: pa.Scalar) -> object:
        try:
            return scalar.as_py()
        except (OverflowError, ValueError):
            return scalar.cast(pa.string()).as_py() if pa.types.is_temporal(scalar.type) else repr(scalar.type)

    return [{name: value(rows[name][row]) for name in rows.column_names} for row in range(rows.num_rows)]


def _ordering(row: Row, merger: ReadMerger) -> Row:
    return {name: row[name] for name in merger.rule.ordering}


def _why_superseded(file_slice: FileSlice, last: FileSlice, replaced_at: str | None) -> str:
    if file_slice.instant != last.instant:
        return "a newer base file has replaced this file slice"
    cause = "replaced this file group: an overwrite, a dropped partition or a clustering"
    return f"{replaced_at} {cause}" if replaced_at else ""


def _versions_in(file_slice: FileSlice, reader: SliceReader, snapshot: Snapshot, why_old: str) -> list[StoredVersion]:
    """Return the key's versions in one slice. `why_old` says why the slice no longer counts, if it does not."""
    assert reader.where
    merger = reader.projection.merger
    versions, compared = [], []
    for file, instant, stored in stored_versions(reader, file_slice):
        rows = reader.where.apply(stored)
        compared.append(rows.select([*merger.rule.ordering, DELETED]))
        kind: Kind = "log" if file.is_log else "base"
        for row in _as_python(rows):
            values = None if row[DELETED] else {name: row[name] for name in snapshot.schema.names}
            time, ordering = row[COMMIT_TIME] or instant, _ordering(row, merger)
            versions.append(StoredVersion(file.path, kind, time, ordering, row[DELETED], values, "superseded", why_old))
    return versions if why_old or not versions else _with_outcomes(versions, pa.concat_tables(compared), merger)


def _with_outcomes(versions: list[StoredVersion], compared: pa.Table, merger: ReadMerger) -> list[StoredVersion]:
    """Mark the winner of one slice as a read finds it: first among the logs, then against the base file."""

    def best(positions: list[int]) -> list[int]:
        return positions and [positions[merger.winners(compared.take(positions), np.zeros(len(positions), int), 1)[0]]]

    in_base, in_logs = ([n for n, version in enumerate(versions) if version.kind == kind] for kind in ("base", "log"))
    (winner,) = best(in_base + best(in_logs))
    reasons = (_why_lost(version, versions[winner], earlier=n < winner) for n, version in enumerate(versions))
    judged = [replace(each, outcome="lost", reason=reason) for each, reason in zip(versions, reasons, strict=True)]
    judged[winner] = replace(versions[winner], outcome="won", reason=_why_won(versions[winner], len(versions)))
    return judged


def _why_won(version: StoredVersion, count: int) -> str:
    if count == 1:
        return "it is the only version in its file slice"
    if _describe_ordering(version.ordering):
        return "it has the highest ordering value, and of equals the later wins"
    return "a delete with no ordering value always wins" if version.ordering else "it is the latest commit's"


def _why_lost(version: StoredVersion, winner: StoredVersion, earlier: bool) -> str:
    if version.ordering == winner.ordering:
        return f"{winner.instant} came later" + (" with the same ordering value" if version.ordering else "")
    if not _describe_ordering(winner.ordering):
        return f"the delete of {winner.instant} has no ordering value, and always wins"
    relation = "it is older than" if earlier else "it arrived late, behind"
    return f"{relation} the version{_describe_ordering(winner.ordering)}"


def _leave_one_winner(versions: list[StoredVersion], alive: bool) -> None:
    """Each file group has a winner of its own. A delete there may only mean that the key moved or came back."""
    deletes = [version for version in versions if version.outcome == "won" and version.deleted]
    last = None if alive else max(deletes, key=lambda v: (v.instant, v.kind != "tombstone"), default=None)
    for number, version in enumerate(versions):
        if version.kind == "tombstone" and not alive:
            reason = "it remembers the delete, so that older rows stay out"
            versions[number] = replace(version, outcome="won" if version is last else "superseded", reason=reason)
        elif version in deletes and version is not last:
            reason = "the key has moved, or has come back since" if alive else "the key was deleted again later"
            versions[number] = replace(version, outcome="superseded", reason=reason)


def _summary(versions: Sequence[StoredVersion], rows: int, snapshot: Snapshot) -> str:
    winners = [version for version in versions if version.outcome == "won"]
    if not versions:
        return "no file holds it. It was never written, or was deleted and its files were cleaned."
    if not winners:
        return "it has no row. A later commit rewrote or replaced its file without it."
    if rows > 1:
        return f"it has {rows} rows, since this table does not keep a key unique."
    winner, rule = winners[-1], snapshot.contract.merge
    state = "deleted by" if winner.deleted else "it reads as the row of"
    summary = f"{state} {winner.instant}{_describe_ordering(winner.ordering)}, under {rule}: {winner.reason}."
    is_filled = snapshot.properties.merging.fills != "nothing" and rows
    return f"{summary} It takes the values that it lacks from the others." if is_filled else summary


def _read_optimized_summary(versions: Sequence[StoredVersion], rows: Sequence[Row], base_rows: Sequence[Row]) -> str:
    if sorted(map(repr, rows)) == sorted(map(repr, base_rows)):
        return "the same as the snapshot."
    bases = (version for version in versions if version.kind == "base" and version.outcome != "superseded")
    shown = " and ".join(f"the row of {base.instant}{_describe_ordering(base.ordering)}" for base in bases) or "no row"
    return f"it shows {shown}. It reads base files only, and the later changes wait in log files until compaction."
