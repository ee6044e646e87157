"""Through a prepare step, a caller changes a write in the light of the stored rows.

The step runs again for each attempt, on that attempt's snapshot.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from lakewright.commit.builder import Contribution
from lakewright.execution.batches import Mask, Positions
from lakewright.execution.spill import SpillStore
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline
from lakewright.write.stage import Chunk


class MergeHooks:
    """Hooks let a prepare step take part in tagging, one shard of keys at a time. They must pickle.

    These defaults change nothing.
    """

    @property
    def arrives_now(self) -> bool:
        """The rows count as later than all that is stored. If not, `before_merge` gets the entries' commit times."""
        return True

    def before_merge(self, rows: pa.Table, entries: pa.Table) -> tuple[pa.Table, pa.Table]:
        """Return the rows to merge, and any stored rows that must be merged after them in place of their entries."""
        return rows, rows[:0]

    def check_keys(self, rows: pa.Table, keys: Positions, entries: pa.Table, entry_keys: Positions) -> None:
        """Raise if some key's versions cannot be merged. `keys` and `entry_keys` number the keys alike."""

    def after_combining(self, rows: pa.Table) -> pa.Table:
        """Mend rows that the merge rule may have made of several versions."""
        return rows

    def choose_tombstones(self, deletes: pa.Table, needed: Mask) -> Mask:
        """Tell which of these rows leave a tombstone if they are deletes. The merge rule needs those in `needed`."""
        return needed

    def arrived_earlier(self, written: pa.Table) -> bool:
        """Tell from their sequence numbers whether any rows of another commit count as older than that commit."""
        return False


@dataclass(frozen=True)
class Prepared:
    """This is what a prepare step makes of one attempt."""

    hooks: MergeHooks = field(default_factory=MergeHooks)
    # Conformed rows to write in place of the staged ones, with the schema that the table then has.
    replacement: tuple[pa.Schema, Iterable[pa.Table]] | None = None
    # This is called under the lock for each write that completed meanwhile, and raises if the two conflict.
    check_concurrent: Callable[[Timeline, Instant], None] = lambda now, theirs: None
    contributions: Sequence[Contribution] = ()


PrepareStep = Callable[[Snapshot, Sequence[Chunk], SpillStore], Prepared]
