"""Files that hold a topic's messages, one to a line, read as the topic would be.

A batch is held in memory, so it may end inside a file. Such a file is listed as taken, and the checkpoint adds:

    "unfinished": {"<name>": [bytes, lines]}     how much of its unpacked text was taken
    "highest": {"<partition>": position}, "truncated": position        see `LogState`
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batches import Positions
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.codecs.debezium.positions import LogState
from lakewright.sources.codecs.registry import message_decoder
from lakewright.sources.files.checkpoint import TakenFile
from lakewright.sources.files.lines import Cursor, Lines, end_of, read_lines
from lakewright.sources.files.listing import ListedFile
from lakewright.sources.files.source import FilesSource
from lakewright.sources.files.splits import FileSplit
from lakewright.sources.messages import MessageRun, MessageSplit, assign_positions, message_batch, replayed_run
from lakewright.sources.rows import Rejected
from lakewright.sources.source import ChangeBatch, Checkpoint, Source, SourceContext, Subscription

_BATCH_BYTES, _RUN_BYTES = 128 * 2**20, 6 * 2**20
# The S3 sink names a file `<topic>+<partition>+<first offset>`, in a folder `partition=<partition>` by default.
_PARTITION = re.compile(r"\+(\d{1,9})\+\d+[^/]*$|(?:^|/)partition=(\d{1,9})/")


@dataclass(frozen=True, slots=True)
class _Text:
    """A file that has been fetched and unpacked. It is kept until its last line has been read."""

    split: FileSplit
    path: Path
    start: Cursor  # where its new lines begin
    resources: ExitStack


@dataclass(frozen=True, slots=True)
class _Piece:
    """Some lines of one file, decoded."""

    split: FileSplit
    lines: Lines
    run: MessageRun
    ends_file: bool


class ArchiveSource(FilesSource):
    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        self._workspace = Workspace(config.folder)
        self._texts: dict[str, _Text] = {}

    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        taken = self._load(subscription)
        queues = self._pending_by_partition(taken, subscription)
        room = (self.config.max_batch_size or _BATCH_BYTES) // max(1, len(queues))
        read = [self._read_partition(files, max(1, room), len(queues), subscription) for files in queues]
        if not (pieces := _aligned(read)):
            return None
        state = self._taken.state
        log = LogState({int(p): at for p, at in state.get("highest", {}).items()}, state.get("truncated", 0))
        runs, log, truncate_below = assign_positions(log, [piece.run for piece in pieces], self.config)
        splits = {piece.split.file.name: piece.split for piece in pieces}
        return replace(
            self._batch(runs),
            checkpoint=self._checkpoint_after(pieces, log),
            chunks=tuple(splits),
            rewritten=tuple(name for name, split in splits.items() if split.is_rewritten),
            truncate_below=truncate_below,
        )

    sample = Source.sample  # batch by batch, since whole files may not fit in memory

    def replay(self, subscription: Subscription, rejected: Sequence[Rejected]) -> ChangeBatch:
        return self._batch([replayed_run(message_decoder(self.config, subscription.roles), rejected)])

    def lag(self, subscription: Subscription) -> int:
        return super().lag(subscription) + len(self._unfinished)

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        files, state = self._taken_at(subscription, to), self._taken.state
        # What is read again includes a partition's first snapshot.
        rewound = {str(_partition_of(name)) for name in self._load(subscription) if name not in files}
        highest = {partition: at for partition, at in state.get("highest", {}).items() if partition not in rewound}
        return self._taken.next_checkpoint(files, alone=True, highest=highest, truncated=state.get("truncated"))

    def close(self) -> None:
        super().close()
        for name in list(self._texts):
            self._release(name)
        self._workspace.close()
        self._workspace = Workspace(self.config.folder)

    @property
    def _unfinished(self) -> dict[str, Cursor]:
        return {name: Cursor(*place) for name, place in self._taken.state.get("unfinished", {}).items()}

    def _batch(self, runs: Sequence[MessageRun]) -> ChangeBatch:
        return message_batch(self.name, MessageSplit("its files", self.config, runs))

    def _pending_by_partition(
        self, taken: Mapping[str, TakenFile], subscription: Subscription
    ) -> list[list[ListedFile]]:
        files, unfinished = self._files(subscription), set(self._unfinished)
        if gone := unfinished.difference(file.name for file in files):
            raise DataError(
                f"{min(gone)}: was removed before all of it was taken. Put it back. To go on without the rest of it, "
                f"run `lakewright checkpoint {subscription.reader} --source {self.name} --to NEXT_FILE`."
            )
        pending = (unfinished - self._postponed).union(file.name for file in self._candidates(taken, subscription))
        queues: dict[int, list[ListedFile]] = {}
        for file in files:
            if file.name in pending:
                queues.setdefault(_partition_of(file.name), []).append(file)
        return list(queues.values())

    def _read_partition(
        self, files: Sequence[ListedFile], room: int, partitions: int, subscription: Subscription
    ) -> tuple[list[_Piece], bool]:
        """Read a partition's share of a batch, and say whether the partition has more."""
        taken, pieces = self._load(subscription), list[_Piece]()
        most_files = self.config.max_batch_files and max(1, self.config.max_batch_files // partitions)
        if most_files and files[0].name in self._unfinished:
            most_files += 1  # that file was counted when it was begun
        splits = filter(None, (self._pending_split(file, taken, subscription) for file in files))
        for split in islice(splits, most_files):
            try:
                of_file = list(self._read_file(split, room, subscription))
            except DataError as error:
                if not split.file.has_changed():
                    raise DataError(f"{split.file.name}: {error}") from error
            if split.file.has_changed():
                self.postpone(subscription, split.file.name)
                continue
            pieces += of_file
            if (room := room - sum(int(piece.lines.ends[-1]) for piece in of_file)) <= 0:
                break
        is_full = room <= 0 or sum(piece.ends_file for piece in pieces) == most_files
        return pieces, is_full and not (pieces[-1].ends_file and pieces[-1].split.file is files[-1])

    def _pending_split(
        self, file: ListedFile, taken: Mapping[str, TakenFile], subscription: Subscription
    ) -> FileSplit | None:
        split = self._examine(file, taken, subscription)
        if split is None and file.name in self._unfinished and file.name not in self._postponed:
            return FileSplit(file, self.config, subscription.roles, taken[file.name].sha256)
        return split

    def _read_file(self, split: FileSplit, room: int, subscription: Subscription) -> Iterator[_Piece]:
        name, text, decoder = split.file.name, self._open(split), message_decoder(self.config, subscription.roles)
        split.sha256 = split.sha256 or text.split.fetched_sha256
        cursor = text.start if split.is_rewritten else self._unfinished.get(name, text.start)
        size = text.path.stat().st_size
        while room > 0 and (lines := read_lines(text.path, cursor, min(room, _RUN_BYTES), _partition_of(name))):
            chunk, count = decoder.decode(lines.messages), len(lines.ends)
            if lines.lacks_last_line_end and count - 1 in chunk.problems:
                raise DataError("its last line is no whole message. If it is still being written, run again later.")
            cursor, room = lines.cursor_after(count), room - int(lines.ends[-1])
            run = MessageRun(lines.messages, chunk, np.ones(count, np.bool_), partial(_locate, name, lines.start))
            yield _Piece(split, lines, run, cursor.offset >= size)
        if cursor.offset >= size:
            self._release(name)
            if not size or cursor == text.start:  # it has no new line, as an empty file that was compressed
                self._touched[name] = TakenFile(split.file.stamp, split.sha256)

    def _open(self, split: FileSplit) -> _Text:
        name, encoding = split.file.name, self.config.encoding
        if (text := self._texts.get(name)) and text.split.file.stamp == split.file.stamp:
            return text if split.bytes_taken else replace(text, start=Cursor())
        self._release(name)
        with ExitStack() as resources:
            packed, start = resources.enter_context(split.on_disk(self._workspace)), Cursor()
            if split.bytes_taken:
                with unpacked(packed, encoding, self._workspace, split.bytes_taken) as old:
                    start = end_of(old)
            path = resources.enter_context(unpacked(packed, encoding, self._workspace))
            self._texts[name] = _Text(split, path, start, resources.pop_all())
        return self._texts[name]

    def _release(self, name: str) -> None:
        if text := self._texts.pop(name, None):
            text.resources.close()

    def _checkpoint_after(self, pieces: Sequence[_Piece], log: LogState) -> Checkpoint:
        added, unfinished = dict(self._touched), self._unfinished
        for piece in pieces:
            file, included = piece.split.file, piece.run.included
            added[file.name] = TakenFile(file.stamp, piece.split.sha256)
            unfinished[file.name] = piece.lines.cursor_after(int(included.sum()))
            if piece.ends_file and included.all():
                del unfinished[file.name]
        return self._taken.next_checkpoint(added, unfinished=unfinished, highest=log.highest, truncated=log.truncated)


def _aligned(partitions: Sequence[tuple[list[_Piece], bool]]) -> list[_Piece]:
    """End every partition before the lowest position at which one of them was cut short.

    A key change is a delete and an insert at one position, mostly in different partitions. The insert takes its
    unchanged values from the deleted row, so the two must be in one batch.
    """
    heights = [_heights(pieces) for pieces, _ in partitions]
    cuts = [int(height[-1]) for height, (_, has_more) in zip(heights, partitions, strict=True) if has_more]
    everything = [piece for pieces, _ in partitions for piece in pieces]
    if not cuts:
        return everything
    # A snapshot's rows wait for nothing. If no partition could move on, the cut position itself is taken.
    for limit in (max(1, min(cuts)), min(cuts) + 1):
        counts = (int(np.searchsorted(height, limit)) for height in heights)
        if kept := [
            each for (pieces, _), count in zip(partitions, counts, strict=True) for each in _head(pieces, count)
        ]:
            return kept
    return everything


def _heights(pieces: Sequence[_Piece]) -> Positions:
    """Return for each line the highest position of a change so far."""
    chunks = [piece.run.chunk for piece in pieces]
    changes = [np.where(chunk.ops == b"r", 0, chunk.positions) for chunk in chunks if chunk.positions is not None]
    return np.maximum.accumulate(np.concatenate([np.zeros(0, np.int64), *changes]))


def _head(pieces: Sequence[_Piece], count: int) -> Iterator[_Piece]:
    """Yield the pieces with only their first `count` lines included."""
    for piece in pieces:
        if count > 0:
            included = np.arange(len(piece.run.included)) < count
            yield replace(piece, run=replace(piece.run, included=included))
        count -= len(piece.run.included)


def _partition_of(name: str) -> int:
    found = _PARTITION.search(name)
    return int(found[1] or found[2]) if found else 0


def _locate(name: str, start: Cursor, index: int) -> str:
    return f"{name}: line {start.lines + index + 1}"
