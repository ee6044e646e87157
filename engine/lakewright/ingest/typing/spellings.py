"""A table remembers how its sources spell names and values, so that a later batch is read as an earlier one was.

The record is one of the table's checkpoints. So it commits with the rows, and is restored and migrated with them.
"""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Self

import pyarrow as pa

from lakewright.commit.checkpoints import SPELLINGS, CheckpointMove
from lakewright.config.column_names import clean_name, distinct_name, spelling
from lakewright.errors import ConfigError
from lakewright.schema.names import fold
from lakewright.schema.types import MAX_NESTING, is_any_list
from lakewright.snapshot.snapshot import Snapshot
from lakewright.table import Table


@dataclass
class Spellings:
    """Columns are given by their folded names, and those of one source as `SOURCE/COLUMN`.

    Attributes:
        names: For each struct's path, the stored name of each spelling. It is empty where they are the same.
        named_by: The source that a stored name was made for, if that spells it otherwise.
        exact: Whether a key or a boolean was first given as text that prints back, and so must always be.
        fractions: The different fractions of a source's column, or None once there are too many to be codes.
        matched: The columns that settings name, and that their source has had.
        filled: The columns that have held a value, in a table with a delete marker.
        untyped: The nested places that are text only because they have had no value.
    """

    names: dict[str, dict[str, str]] = field(default_factory=dict)
    named_by: dict[str, str] = field(default_factory=dict)
    exact: dict[str, bool] = field(default_factory=dict)
    fractions: dict[str, list[str] | None] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)
    filled: set[str] = field(default_factory=set)
    untyped: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, snapshot: Snapshot) -> Self:
        """A table that was fed before it kept this record is taken to have had all its columns."""
        if SPELLINGS not in (checkpoints := snapshot.timeline.extra_metadata.checkpoints):
            return cls(filled=set(map(fold, snapshot.schema.names)) if checkpoints else set())
        stored = json.loads(checkpoints[SPELLINGS])
        return cls(**stored | {name: set(stored.get(name, ())) for name in ("matched", "filled", "untyped")})

    @classmethod
    def load(cls, table: Table | None) -> Self:
        return cls.of(Snapshot.load(table.context.storage)) if table else cls()

    def moves(self, snapshot: Snapshot) -> list[CheckpointMove]:
        """Return the move that stores the record, if it has changed."""
        parts = {name: part for name, part in vars(self).items() if part}
        text = json.dumps(parts, default=sorted, sort_keys=True, separators=(",", ":"))
        before = snapshot.timeline.extra_metadata.checkpoints.get(SPELLINGS)
        return [] if text == before else [CheckpointMove(SPELLINGS, before, text)]

    def copy(self) -> Self:
        return deepcopy(self)

    def reserve(self, names: Mapping[str, str]) -> None:
        """Keep each column for the name by which the table's settings call it."""
        for name, column in names.items():
            owners = self.names.setdefault("", {})
            known = owners.get(spelling(name), column) or fold(name)
            rivals = {(stored or other).lower() for other, stored in owners.items() if other != spelling(name)}
            if known.lower() != column.lower() or column.lower() in rivals:
                own = owners.get(spelling(name)) or distinct_name(name, rivals)
                raise ConfigError(f"{column!r} holds another column than {name!r}. In the settings, call it {own!r}.")
            owners[spelling(name)] = "" if column.lower() == spelling(name) else column

    def stored_name(self, name: str) -> str:
        """Return the folded name of the column that a setting means."""
        return fold(self.names.get("", {}).get(spelling(name)) or name)

    @property
    def columns(self) -> set[str]:
        """The sources have brought the columns with these folded names."""
        return self.filled | {(stored or own).lower() for own, stored in self.names.get("", {}).items()}

    @property
    def shared_names(self) -> set[str]:
        """Each of these is the folded name of more than one column, before all but one got a suffix."""
        return {fold(own) for own, stored in self.names.get("", {}).items() if stored and fold(stored) != fold(own)}

    def rename(
        self, fields: Sequence[pa.Field], source: str | None, parent: str = "", depth: int = 0
    ) -> list[pa.Field]:
        """Give fields their stored names, at every depth. With no `source`, the names are the user's own choice."""
        names = self._assign([each.name for each in fields], source, parent)
        return [
            each.with_name(name).with_type(self._rename_inside(each.type, source, f"{parent}{name.lower()}.", depth))
            for each, name in zip(fields, names, strict=True)
        ]

    def _rename_inside(self, kind: pa.DataType, source: str | None, path: str, depth: int) -> pa.DataType:
        if depth > MAX_NESTING or not pa.types.is_nested(kind):
            return kind
        if pa.types.is_struct(kind):
            return pa.struct(self.rename(list(kind), source, path, depth + 1))
        inner = kind.item_field if pa.types.is_map(kind) else kind.value_field if is_any_list(kind) else None
        if inner is None or (renamed := self._rename_inside(inner.type, source, path, depth + 1)) == inner.type:
            return kind
        if pa.types.is_map(kind):
            return pa.map_(kind.key_field, inner.with_type(renamed))
        if pa.types.is_large_list(kind):
            return pa.large_list(inner.with_type(renamed))
        return pa.list_(inner.with_type(renamed), getattr(kind, "list_size", -1))

    def _assign(self, names: Sequence[str], source: str | None, parent: str) -> list[str]:
        owners = self.names.setdefault(parent, {})
        stored = {name: owners[own] or clean_name(name) for name in names if (own := spelling(name)) in owners}
        if len(stored) == len(names):
            return list(stored.values())
        taken = {(column or own).lower() for own, column in owners.items()}
        used = {column.lower() for column in stored.values()}
        # A name that needs no change has the first right to itself.
        for name in sorted((name for name in names if name not in stored), key=lambda n: spelling(n) != fold(n)):
            is_plain, column = spelling(name) == fold(name), clean_name(name)
            is_from_elsewhere = source is None or self.named_by.get(parent + fold(name)) != source
            # An export of the table, or a transform, calls a column by its stored name.
            if not (is_plain and is_from_elsewhere and fold(name) in taken - used):
                column = distinct_name(name, taken)
                owners[spelling(name)] = "" if column.lower() == spelling(name) else column
                if source and owners[spelling(name)]:
                    self.named_by[parent + column.lower()] = source
            stored[name] = column
            taken.add(column.lower())
            used.add(column.lower())
        return [stored[name] for name in names]

    def add_names(self, later: "Spellings") -> bool:
        """Add the names that the reader of later rows gave. Return False, and add none, if they clash with ours."""
        merged = {parent: owners | self.names.get(parent, {}) for parent, owners in later.names.items()}
        for parent, owners in merged.items():
            columns = {own: (column or own).lower() for own, column in owners.items()}
            is_same = all(columns[own] == (column or own).lower() for own, column in later.names[parent].items())
            if not is_same or len(set(columns.values())) < len(columns):
                return False
        self.names, self.named_by = self.names | merged, later.named_by | self.named_by
        return True

    def add_values(self, later: "Spellings") -> None:
        """Add what the reader of later rows found out about values and settings."""
        self.exact = later.exact | self.exact
        self.matched |= later.matched
        self.filled |= later.filled
        for name, theirs in later.fractions.items():
            ours = self.fractions.get(name, [])
            self.fractions[name] = None if ours is None or theirs is None else sorted({*ours, *theirs})
