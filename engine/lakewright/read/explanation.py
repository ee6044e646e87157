"""Holds the answer of `Table.explain`, which says why a key reads as it does."""

from dataclasses import dataclass
from typing import Any, Literal

from lakewright.text import printable

Row = dict[str, Any]
Outcome = Literal["won", "lost", "superseded"]


@dataclass(frozen=True, slots=True)
class StoredVersion:
    """Describes one place where a key is stored. It is `superseded` if a newer base file has replaced its slice."""

    file: str
    kind: Literal["base", "log", "tombstone"]
    instant: str
    ordering: Row
    deleted: bool
    row: Row | None
    outcome: Outcome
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
            what = ("delete" if version.deleted else "row") + describe_ordering(version.ordering)
            lines += [
                f"  {version.instant}  {version.outcome:10}  {what}: {version.reason}",
                f"      in {version.file}",
            ]
        lines.append(f"Read-optimized view: {self.read_optimized_reason}")
        return "\n".join(map(printable, lines))


def describe_ordering(ordering: Row) -> str:
    values = ", ".join(f"{name}={value}" for name, value in ordering.items() if value is not None)
    return f" with {values}" if values else ""
