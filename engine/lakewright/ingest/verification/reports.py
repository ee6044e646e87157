"""These report a comparison and a repair. They hold keys, and no other value of a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from lakewright.format.instants import Instant
from lakewright.text import counted

_MOST_COLUMNS_NAMED = 10


@dataclass(frozen=True, slots=True)
class Difference:
    """A key is `missing` from the table, `extra` in it, `changed`, or `repeated` on either side.

    One of several columns is spelt `a:1,b:2`. The key is empty for a row that has none.
    """

    key: str
    kind: Literal["missing", "extra", "changed", "repeated"]
    reason: str = ""
    columns: tuple[str, ...] = field(default=(), compare=False)  # those that differ in a changed row


@dataclass(frozen=True, slots=True)
class Verification:
    table: str
    columns: tuple[str, ...]  # those that were compared
    source_rows: int
    table_rows: int
    missing: int = 0
    extra: int = 0
    changed: int = 0
    differences: tuple[Difference, ...] = ()  # the first ones
    unstorable: int = 0  # rows of the database that the table cannot store, which are among the missing
    first_unstorable: str | None = None
    repeated: int = 0
    changed_columns: Mapping[str, int] = field(default_factory=dict)  # in how many rows each differs
    lagging: int = 0  # keys that differed at first, and have not been confirmed as drift; they are no differences
    # The input that the table did not take in time, by source; None if one cannot tell. The differences may be lag.
    backlog: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def is_equal(self) -> bool:
        return not (self.missing or self.extra or self.changed or self.repeated)

    @property
    def summary(self) -> str:
        """This line has no key, so it may go into a log or an alert."""
        lag = f"; {counted(self.lagging, 'key')} changed during the comparison" if self.lagging else ""
        if self.is_equal:
            return f"no difference in {counted(self.table_rows, 'row')} of {', '.join(self.columns)}{lag}"
        named = [f"{name} in {rows:,}" for name, rows in self.changed_columns.items()]
        named[_MOST_COLUMNS_NAMED:] = ["..."] * (len(named) > _MOST_COLUMNS_NAMED)
        changed = f"{self.changed:,} changed" + (f" ({', '.join(named)})" if named else "")
        repeated = f", {self.repeated:,} repeated" if self.repeated else ""
        return (
            f"{self.missing:,} missing from the table, {self.extra:,} extra, {changed}{repeated}; "
            f"the database has {counted(self.source_rows, 'row')}, the table {self.table_rows:,}{lag}"
        )

    @property
    def advice(self) -> str | None:
        """Say why the differences may be lag, if they may."""
        if not self.backlog:
            return None
        name, left = next(iter(self.backlog.items()))
        state = "could not be asked" if left is None else "has input that the table has not taken"
        return f"This may be lag: source {name!r} {state}. Run `lakewright ingest {self.table}`, and compare again."


@dataclass(frozen=True, slots=True)
class Repair:
    """`before` is what was to be repaired, and `after` what a comparison found once the commits were made."""

    before: Verification
    instants: tuple[Instant, ...]
    after: Verification

    @property
    def summary(self) -> str:
        done = [instant.summary for instant in self.instants if instant.summary]
        kinds = ("inserted", "updated", "deleted")
        rows = ", ".join(f"{sum(getattr(each, f'rows_{kind}') for each in done):,} {kind}" for kind in kinds)
        return f"repaired in {counted(len(self.instants), 'commit')}; rows: {rows}"

    @property
    def advice(self) -> str:
        """Say why differences may be left."""
        return self.after.advice or (
            "A repair cannot mend a key that the database repeats, or a row that cannot be stored: correct those in "
            "the database. While such a row's key cannot be told, it deletes nothing. "
            "Nor can it lower a row's `ordering` value: for that, load a new table."
        )
