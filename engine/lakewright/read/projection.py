"""This turns what any file holds into versions: the wanted columns in the table's present types, and `DELETED`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.errors import UnsupportedTableError
from lakewright.execution.batches import all_false, flat
from lakewright.execution.lazy import lazy
from lakewright.format.properties import TableProperties
from lakewright.merge.precedence import precedence_of
from lakewright.merge.read_merger import ABSENT, ReadMerger
from lakewright.schema.evolve import evolve, evolve_field
from lakewright.schema.keys import format_keys, is_composite
from lakewright.schema.meta import DELETED, HUDI_DELETE_MARKER, OPERATION, RECORD_KEY, nullable, with_meta_columns
from lakewright.snapshot.column_ids import ColumnIds
from lakewright.snapshot.snapshot import Snapshot

_FLINK_DELETES = ("D", "-D", "-U")


@dataclass(frozen=True)
class Projection:
    """A projection names the columns that a read wants, and makes them from any file's columns.

    `names` are columns of `stored`, or paths into them, such as `source.lsn`, which keys and orderings may be.
    """

    properties: TableProperties
    stored: pa.Schema
    column_ids: ColumnIds
    names: tuple[str, ...] = ()

    @classmethod
    def of(cls, snapshot: Snapshot, names: Iterable[str]) -> Self:
        stored = nullable(with_meta_columns(snapshot.schema))
        return cls(snapshot.properties, stored, snapshot.column_ids).only(names)

    def only(self, names: Iterable[str]) -> Self:
        return replace(self, names=tuple(dict.fromkeys(names)))

    @lazy
    def for_merging(self) -> Self:
        """A merge needs the record key and the ordering columns too."""
        return self.only([*self.names, RECORD_KEY, *self.merger.rule.ordering])

    @lazy
    def merger(self) -> ReadMerger:
        settings = self.properties.merging
        # Older writers record their default ordering field even when the table has no such column.
        ordering = tuple(name for name in settings.ordering if self._type_of(name))
        return ReadMerger(precedence_of(ordering, settings.by_binlog), settings)

    @lazy
    def schema(self) -> pa.Schema:
        return pa.schema([*((name, self._type_of(name)) for name in self.names), (DELETED, pa.bool_())])

    def names_in_file(self, instant: str, in_log: bool, available: Iterable[str]) -> list[str]:
        """Choose which of the `available` columns to read from a file that `instant` wrote."""
        renames = self.column_ids.renames(instant)
        names = [*self._source_columns, *(self._delete_markers if in_log else ())]
        needed = (renames.get(name, (name, {}))[0] for name in names)
        wanted = {name.lower() for name in needed if name}
        return [name for name in available if name.lower() in wanted]

    def versions(self, rows: pa.Table, partition: str, instant: str, in_log: bool, partial: bool = False) -> pa.Table:
        """Turn rows that `instant` wrote into versions. Only a log's rows can be deletes, or `partial`."""
        renames = self.column_ids.renames(instant)
        if (shortcut := self._shortcut) and not renames and rows.schema == shortcut[0]:
            return rows.select(shortcut[1]).rename_columns(self.names).append_column(DELETED, all_false(rows.num_rows))
        in_file = dict(zip(rows.column_names, map(flat, rows.columns), strict=True))
        partitioning, length, columns = self.properties.partitioning, rows.num_rows, {}
        from_path = partitioning.values(partition) if partitioning.dropped else {}
        for field in map(self.stored.field, self._source_columns):
            if field.name in from_path:
                value = evolve(pa.array([from_path[field.name]], pa.string()), field.type, {})[0]
                columns[field.name] = pa.repeat(value, length)
            else:
                columns[field.name] = evolve_field(in_file, length, field, renames)
        outputs = [self._output_column(name, columns) for name in self.names]
        deleted = self._delete_flags(in_file, length) if in_log else all_false(length)
        versions = pa.Table.from_arrays([*outputs, deleted], schema=self.schema)
        for name in self.names if partial else ():
            if renames.get(name, (name, {}))[0] not in in_file and name not in from_path:
                versions = versions.append_column(ABSENT + name, pa.repeat(True, length))
        return versions

    def deletes(self, keys: pa.Table) -> pa.Table:
        """Turn a delete block's record keys and ordering values into versions."""
        known = keys.column_names if self.merger.settings.deletes_are_ordered else [RECORD_KEY]
        kinds = zip(self.names, self.schema.types, strict=False)
        columns = [keys[name] if name in known else pa.nulls(keys.num_rows, kind) for name, kind in kinds]
        return pa.Table.from_arrays([*columns, pa.repeat(True, keys.num_rows)], schema=self.schema)

    @lazy
    def _source_columns(self) -> list[str]:
        """These are the top-level columns that `names` come from."""
        return list(dict.fromkeys(part.partition(".")[0] for name in self.names for part in self._parts_of(name)))

    @lazy
    def _shortcut(self) -> tuple[pa.Schema, list[int]] | None:
        """Most files need only have columns picked. This is such a file's schema, and the positions to pick."""
        reads_markers = not self._delete_markers.keys().isdisjoint(self._source_columns)
        if self.properties.partitioning.dropped or not self.names or reads_markers:
            return None
        in_file = pa.schema(field for field in self.stored if field.name in self._source_columns)
        positions = [-1 if more else in_file.get_field_index(name) for name, *more in map(self._parts_of, self.names)]
        is_plain = min(positions) >= 0 and [in_file.types[position] for position in positions] == self.schema.types[:-1]
        return (in_file, positions) if is_plain else None

    @lazy
    def _delete_markers(self) -> dict[str, Sequence[str]]:
        """A log's row is a delete if any of these columns has one of its texts."""
        markers: dict[str, Sequence[str]] = {HUDI_DELETE_MARKER: ("true",), OPERATION: _FLINK_DELETES}
        custom = self.merger.settings.delete_marker
        return markers | {custom[0]: custom[1:]} if custom else markers

    @lazy
    def _key_columns(self) -> tuple[str, ...]:
        if not (key := self.properties.contract.key) or not all(map(self._type_of, key)):
            raise UnsupportedTableError(
                f"{self.properties.location} has neither meta columns nor key columns, so its rows have no keys "
                "to be matched by. Only its plain rows can be read."
            )
        return key

    def _parts_of(self, name: str) -> tuple[str, ...]:
        return self._key_columns if name == RECORD_KEY and self._rebuilds_keys else (name,)

    @lazy
    def _rebuilds_keys(self) -> bool:
        """The record key is made from the key columns if files lack it, or if it would only repeat one."""
        properties, key = self.properties, self.properties.contract.key
        is_plain = properties.is_ours and not properties.adopted and not is_composite(properties.contract)
        repeats = is_plain and key[0] in self.names
        return not properties.has_meta_columns or (repeats and self._type_of(key[0]) == pa.string())

    @lazy
    def _row_type(self) -> pa.DataType:
        return pa.struct(self.stored)

    def _type_of(self, name: str) -> pa.DataType | None:
        kind = self._row_type
        for part in name.split("."):
            if not pa.types.is_struct(kind) or kind.get_field_index(part) < 0:
                return None
            kind = kind.field(part).type
        return kind

    def _output_column(self, name: str, columns: Mapping[str, pa.Array]) -> pa.Array:
        if name == RECORD_KEY and self._rebuilds_keys:
            parts = pa.table({part: self._output_column(part, columns) for part in self._key_columns})
            return flat(format_keys(parts, self._key_columns, composite=len(self._key_columns) > 1))
        top, *path = name.split(".")
        return pc.struct_field(columns[top], path) if path else columns[top]

    def _delete_flags(self, in_file: Mapping[str, pa.Array], length: int) -> pa.Array:
        deleted = all_false(length)
        for name in self._delete_markers.keys() & in_file.keys():
            texts = evolve(in_file[name], pa.string(), {})
            deleted = pc.or_(deleted, pc.is_in(texts, pa.array(self._delete_markers[name])))
        return deleted
