"""This module renames and drops columns and struct fields, in a table's rows and in a source's alike."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Self

import pyarrow as pa

from lakewright.config.column_names import clean_name
from lakewright.config.renames import ColumnFates
from lakewright.schema.cast import null_mask
from lakewright.schema.names import fold


class Column(NamedTuple):
    path: str  # folded, and as it was before any rename of its own
    field: pa.Field
    values: pa.Array


# This makes one column of those that have or get a new name, which may be a single one.
Join = Callable[[Sequence[Column]], Column]


def fold_path(path: str) -> str:
    return ".".join(map(fold, path.split(".")))


def folded_paths(fields: Iterable[pa.Field], prefix: str = "") -> set[str]:
    """Return the path of every column, and of every field of a struct."""
    paths = set()
    for field in fields:
        paths.add(path := prefix + fold(field.name))
        if pa.types.is_struct(field.type):
            paths |= folded_paths(field.type, f"{path}.")
    return paths


def as_spelt(schema: pa.Schema, path: str) -> str:
    """Return a folded path as the schema spells it."""
    fields, names = schema, []
    for name in path.split("."):
        found = next(each for each in fields if fold(each.name) == name)
        fields = found.type
        names.append(found.name)
    return ".".join(names)


@dataclass(frozen=True)
class Renames:
    """`names` gives new names by folded path. A field's path has its struct's new name."""

    names: Mapping[str, str]
    dropped: Set[str] = frozenset()

    @classmethod
    def of(cls, fates: ColumnFates) -> Self:
        names = {fold_path(old): clean_name(new.rpartition(".")[2]) for old, new in fates.renamed.items()}
        return cls(names, frozenset(map(fold_path, fates.dropped)))

    def __bool__(self) -> bool:
        return bool(self.names or self.dropped)

    def new_path(self, path: str) -> str:
        """Return what a folded path becomes."""
        new = ""
        for name in path.split("."):
            new += fold(self.names.get(new + name, name)) + "."
        return new[:-1]

    def apply(self, rows: pa.RecordBatch, join: Join) -> pa.RecordBatch:
        columns = self._columns(rows.schema, rows.columns, "", join)
        return pa.record_batch([each.values for each in columns], pa.schema(each.field for each in columns))

    def schema(self, schema: pa.Schema, join: Join) -> pa.Schema:
        return self.apply(pa.RecordBatch.from_pylist([], schema), join).schema if self else schema

    def _columns(self, fields: Iterable[pa.Field], arrays: Sequence[pa.Array], prefix: str, join: Join) -> list[Column]:
        """A renamed column keeps its place. So does a struct, unless it has no field left."""
        by_name: dict[object, list[Column]] = {}
        targets = {self.new_path(path) for path in self.names}
        for place, (field, values) in enumerate(zip(fields, arrays, strict=True)):
            path = prefix + fold(field.name)
            field = field.with_name(self.names.get(path, field.name))
            if not self.dropped.isdisjoint([path, new := prefix + fold(field.name)]):
                continue
            if pa.types.is_struct(field.type) and any(p.startswith(f"{new}.") for p in (*self.names, *self.dropped)):
                if not (inner := self._columns(field.type, values.flatten(), f"{new}.", join)):
                    continue
                _, children, child_values = zip(*inner, strict=True)
                values = pa.StructArray.from_arrays(child_values, fields=children, mask=null_mask(values))
                field = field.with_type(values.type)
            by_name.setdefault(new if new in targets else place, []).append(Column(path, field, values))
        return [join(same) if name in targets else same[0] for name, same in by_name.items()]
