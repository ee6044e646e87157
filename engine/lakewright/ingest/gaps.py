"""A table remembers where its change log has left something untold, until somebody has checked the rows.

The record is kept among the checkpoints, so that it commits with its rows, and is restored and migrated with them.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from lakewright.commit.checkpoints import OWN_PREFIX, CheckpointMove
from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.schema.names import fold
from lakewright.snapshot.snapshot import Snapshot
from lakewright.sources.codecs.debezium.envelopes import Events
from lakewright.sources.messages import MessageSplit
from lakewright.sources.source import ChangeBatch

# `lakewright checkpoint --to` takes this word for a move to the same place, which forgets the gaps.
CHECKED = "checked"

_PREFIX = f"{OWN_PREFIX}gaps:"
_CAUSES = {
    "snapshot": "It has had a second snapshot, which does not say which rows were deleted before it.",
    "restore": "Its database's log has begun anew, and does not say which changes a restore has undone.",
    "moves": "Its updates have no `before`, so one that changes the table's key leaves the old row. Give the table the "
    "database's key, or send whole envelopes under "
    "REPLICA IDENTITY FULL. If that key never changes, give the source `trust_key: true`.",
}


@dataclass(frozen=True)
class Gaps:
    """Columns go by their folded names."""

    source: str
    text: str | None = None  # as it is stored
    columns: frozenset[str] = frozenset()  # all that its messages have had
    added: frozenset[str] = frozenset()  # those that older rows may have been given a value in
    causes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, snapshot: Snapshot, source: str) -> Self:
        text = snapshot.timeline.extra_metadata.checkpoints.get(_PREFIX + source)
        stored = json.loads(text or "{}")
        return cls(source, text, *(frozenset(stored.get(name, ())) for name in ("columns", "added", "causes")))

    def after(self, batch: ChangeBatch, source: SourceConfig, snapshot: Snapshot, schema: pa.Schema) -> Self:
        """Return the record once the batch has been written to `snapshot`, which then has `schema`."""
        changes = [each for split in batch.splits if isinstance(split, MessageSplit) for each in split.changes]
        causes, groups = set(self.causes), list[Events]()
        for run, chunk in changes:
            assert run.placed
            log, has_position = chunk.log, run.included & (chunk.log["position"] > 0)
            found = {
                "snapshot": run.included & run.placed.is_second_snapshot,
                "restore": has_position & run.placed.begins_era & ~log["is_binlog"],
                "moves": run.included & chunk.hides_moves & (not source.trust_key),
            }
            causes |= {cause for cause, mask in found.items() if mask.any()}
            groups += [each for each in chunk.groups if (run.included[each.indexes] & (each.ops != b"d")).any()]
        if not groups:
            return replace(self, causes=frozenset(causes))
        names = [frozenset(map(fold, each.columns)) for each in groups]
        has_rows = not self.columns and not source.transform and snapshot.file_slices
        earlier = self.columns or frozenset.intersection(*names)
        earlier &= frozenset(map(fold, snapshot.schema.names)) if has_rows else earlier
        added = {name for each in groups for name in _filled(each) if name not in earlier} & set(
            map(fold, schema.names)
        )
        return replace(self, columns=self.columns.union(*names), added=self.added | added, causes=frozenset(causes))

    def checked(self) -> Self:
        return replace(self, added=frozenset(), causes=frozenset())

    def moves(self) -> list[CheckpointMove]:
        record = {name: sorted(getattr(self, name)) for name in ("columns", "added", "causes") if getattr(self, name)}
        text = json.dumps(record, separators=(",", ":"))
        return [] if text == (self.text or "{}") else [CheckpointMove(_PREFIX + self.source, self.text, text)]

    def describe(self, config: TableConfig) -> list[str]:
        """Say what is untold. A column that only has a new name, or is not stored, has no such gap."""
        settled = set(map(fold, [*config.fates.renamed.values(), *config.fates.dropped]))
        causes = [cause for name, cause in _CAUSES.items() if name in self.causes]
        if added := sorted(self.added - settled):
            names = ", ".join(map(repr, added))
            causes.append(f"It has gained {names}, and does not send the default that older rows may have been given.")
        return causes


def _filled(events: Events) -> Iterator[str]:
    """Yield the columns of changes that may have a default. Without a schema, that is any that has a value."""
    if np.any(events.ops != b"r"):
        has_values = (name for name, texts in events.columns.items() if texts.null_count < len(texts))
        yield from map(fold, events.row.filled if events.row else has_values)
