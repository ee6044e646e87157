"""A truncate removes every row below a position in the log. Its watermark keeps such rows out, with no tombstones."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from lakewright.commit.checkpoints import OWN_PREFIX
from lakewright.commit.conflicts import conflict
from lakewright.config.source import LOAD_POSITION, POSITION
from lakewright.execution.batches import replacing
from lakewright.format.commits import ExtraMetadata
from lakewright.format.instants import Instant
from lakewright.read.slices import SliceReader
from lakewright.schema.meta import DELETED, RECORD_KEY
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline

# The watermark is kept among the checkpoints, so that it is carried, restored and migrated with them.
_WATERMARK = f"{OWN_PREFIX}truncated"


def source_checkpoints(checkpoints: Mapping[str, str]) -> dict[str, str]:
    """Return a commit's checkpoints without those that are no source's."""
    return {name: checkpoint for name, checkpoint in checkpoints.items() if not name.startswith(OWN_PREFIX)}


def _stored_watermark(timeline: Timeline) -> int:
    return int(timeline.extra_metadata.checkpoints.get(_WATERMARK, 0))


class Truncation:
    """This is the truncate watermark of one attempt, which began from `snapshot`. Zero stands for none."""

    def __init__(self, snapshot: Snapshot, requested: int) -> None:
        self.snapshot, self._stored = snapshot, _stored_watermark(snapshot.timeline)
        self.watermark, self.is_new = max(requested, self._stored), requested > self._stored

    def deletes(self, memory_budget: int) -> Iterator[pa.Table]:
        """Yield a delete for each stored row that a new watermark removes."""
        contract = self.snapshot.contract
        columns = [RECORD_KEY, POSITION, *contract.key, *contract.partition_columns, *contract.ordering]
        reader = SliceReader.of(self.snapshot, columns, memory_budget)
        for rows in (rows for each in self.snapshot.file_slices for rows in reader.rows(each)):
            rows = replacing(rows.select(reader.projection.names), {POSITION: rows[POSITION].fill_null(LOAD_POSITION)})
            rows = rows.filter(pc.less(rows[POSITION], self.watermark))
            yield rows.append_column(DELETED, pa.repeat(True, rows.num_rows))

    def check_concurrent(self, now: Timeline, theirs: Instant) -> None:
        """A truncate depends on every row, so it conflicts with any other write."""
        if self.is_new or _stored_watermark(now) != self._stored:
            raise conflict(now, theirs, "wrote to it, and one of the two is a truncate")

    def contribute(self, extra: ExtraMetadata, now: Timeline) -> ExtraMetadata:
        checkpoints = {**extra.checkpoints, _WATERMARK: str(self.watermark)}
        return replace(extra, checkpoints=checkpoints) if self.is_new else extra
