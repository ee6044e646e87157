"""This module decides which blocks of a slice's logs count at a moment, and in what order."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import pyarrow as pa

from lakewright.format.log_file import BlockType, Damage, Header, LogBlock, ReadRange, find_blocks
from lakewright.read.fetching import PREFETCHED_LOG_BYTES, log_ranges
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.inventory import commit_vouches_for
from lakewright.snapshot.timeline import Moment
from lakewright.storage.committed import error_context
from lakewright.storage.prefetch import ByteRange, with_prefetch


@dataclass(frozen=True, slots=True)
class Block:
    """This locates a block of a log file without loading it. `read` reads a range of that file."""

    file: DataFile
    instant: str
    frame: LogBlock
    read: ReadRange = field(compare=False)

    @property
    def compacted_instants(self) -> list[str]:
        """A log compaction joined the blocks of these instants into this one."""
        return [time for time in self.frame.header.get(Header.COMPACTED_INSTANTS, "").split(",") if time]

    def load(self) -> pa.Buffer:
        return self.read(self.frame.start, self.frame.size)

    def ranges(self) -> list[ByteRange]:
        """Return what to prefetch of the block, which is nothing if it is so large that it is streamed."""
        content = ByteRange(self.file.path, self.frame.start, self.frame.size)
        return [content] if content.size <= PREFETCHED_LOG_BYTES else []


def committed_blocks(logs: Sequence[DataFile], moment: Moment) -> list[Block]:
    """Return the blocks in the order they were written, without those of failed and rolled back writes."""
    by_instant: dict[str, list[Block]] = {}
    with closing(with_prefetch(moment.timeline.storage, logs, lambda log: log_ranges([log]))) as fetched:
        for block in [block for log in fetched for block in _blocks_of(log, moment)]:
            if block.frame.type == BlockType.COMMAND:
                by_instant.pop(block.frame.header.get(Header.ROLLED_BACK, ""), None)
            elif moment.shows(block.instant):
                by_instant.setdefault(block.instant, []).append(block)
    return [block for blocks in by_instant.values() for block in blocks]


def before_log_compaction(blocks: Sequence[Block]) -> list[Block]:
    """Leave out each compacted block, while the blocks that it stands for are there."""
    instants = {block.instant for block in blocks}
    return [block for block in blocks if instants.isdisjoint(block.compacted_instants)]


def after_log_compaction(blocks: Sequence[Block]) -> list[Block]:
    """Put each compacted block in the place of the last block that it stands for, and leave those out."""
    by_instant: dict[str, list[Block]] = {}
    for block in blocks:
        by_instant.setdefault(block.instant, []).append(block)
    successor: dict[str, str] = {}
    newest_first: dict[str, None] = {}
    for instant in reversed(by_instant):
        final = successor.get(instant, instant)
        compacted = by_instant[instant][0].compacted_instants
        successor |= dict.fromkeys(compacted, final)
        if not any(time in by_instant for time in compacted):
            newest_first.setdefault(final)
    return [block for instant in reversed(newest_first) for block in by_instant[instant]]


def _blocks_of(log: DataFile, moment: Moment) -> Iterator[Block]:
    """Yield a log's blocks. Damage is an error where a commit vouches for the bytes, and is skipped elsewhere."""
    timeline = moment.timeline
    with error_context(timeline.storage, log.path):
        read = log.checked_bytes(timeline.storage)
        for frame in list(find_blocks(read, log.size)) or [Damage(0, "it is empty")]:
            if isinstance(frame, Damage):
                if commit_vouches_for(timeline, log, frame.start):
                    raise ValueError(frame.reason)
                continue
            instant = frame.header.get(Header.INSTANT, "")
            # A damaged time would make a committed block pass for a failed write's.
            is_stray = frame.type == BlockType.COMMAND or not timeline.is_committed(instant) or instant < log.instant
            if is_stray and log.committed_size is not None and commit_vouches_for(timeline, log, frame.start):
                raise ValueError(f"a committed block says that it is a {frame.type.name} of the time {instant!r}")
            yield Block(log, instant, frame, read)
