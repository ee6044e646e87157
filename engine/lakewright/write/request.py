"""A write request holds all that an attempt needs, so that a retry never reads the input again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.execution.runner import TaskRunner
from lakewright.execution.spool import Piece
from lakewright.write.prepare import PrepareStep, as_staged
from lakewright.write.stage import Chunk

Operation = Literal["bulk_insert", "upsert", "delete", "insert_overwrite", "insert_overwrite_table", "delete_partition"]


@dataclass(frozen=True)
class WriteRequest:
    operation: Operation
    schema: pa.Schema
    chunks: Sequence[Chunk] = ()
    replaces: Callable[[str], bool] | None = None  # tells which partitions it takes out of the table
    remote: TaskRunner | None = None  # the cluster that staged its rows, which then tags them too
    moves: Sequence[CheckpointMove] = ()
    prepare: PrepareStep = as_staged
    inherited_tombstones: Sequence[Piece] = ()  # another table's, for this one to take over
    follows_compaction: bool = False  # it has asked for a compaction once, and does not ask again
