"""An archive's files hold a topic's messages, one to a line, and are read as the topic would be.

Each line is a message's value, as Kafka Connect's S3 sink writes it, and `null` is a tombstone. A console consumer may
print the time, partition, offset and key before it, each ended by a tab.

A batch is held in memory, so it may end inside a file. Such a file is listed as taken, and the checkpoint adds:

    "unfinished": {"<name>": [bytes, lines]}     how much of its unpacked text was taken
    "highest", "truncated" and "log"             see `LogState.dump`
"""

import codecs
import re
import sys
from array import array
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.batches import Positions, as_mask
from lakewright.sources.codecs.compression import unpacked
from lakewright.sources.codecs.debezium.positions import LogState
from lakewright.sources.codecs.messages import MAX_MESSAGE_BYTES, Messages
from lakewright.sources.codecs.registry import message_decoder
from lakewright.sources.files.listing import ListedFile
from lakewright.sources.files.recognition import Change, Pending
from lakewright.sources.files.source import AGAIN, FilesSource
from lakewright.sources.files.split import FileSplit
from lakewright.sources.key_changes import Half, find_stops, possible_halves
from lakewright.sources.messages import MessageRun, MessageSplit, assign_positions, replayed_run
from lakewright.sources.rows import Rejected
from lakewright.sources.source import ChangeBatch, Checkpoint, Source, SourceContext, Subscription

_BATCH_BYTES, _RUN_BYTES = 128 * 2**20, 6 * 2**20
# A batch stops growing towards the other half of a key change once it holds this much.
_GROWN_BYTES = 256 * 2**20
# The S3 sink names a file `<topic>+<partition>+<first offset>`, in a folder `partition=<partition>` by default.
_PARTITION = re.compile(r"\+(\d{1,9})\+\d+[^/]*$|(?:^|/)partition=(\d{1,9})/")
_LOG_STATE = ("highest", "truncated", "log")
_LONGEST_LINE = 4 * MAX_MESSAGE_BYTES
_PRINTED_FIELDS = (
    r"^(?:(?:CreateTime|LogAppendTime|Partition|Offset):\d+\t)*(?:null\t|(?P<key>\{[^\t]*\})\t)?(?P<value>(?s:.*))"
)


class _Cursor(NamedTuple):
    """This many bytes and line ends of a file's unpacked text come before the place."""

    offset: int = 0
    lines: int = 0


class _Lines(NamedTuple):
    """Consecutive lines. A message's offset is its line's number."""

    messages: Messages
    start: _Cursor
    ends: Positions  # the byte that follows each line, counted from `start`
    lacks_last_line_end: bool

    def locate(self, file: str, index: int) -> str:
        return f"{file}: line {self.start.lines + index + 1}"

    def cursor_after(self, count: int) -> _Cursor:
        """Return the place that follows the first `count` lines."""
        line_ends = count - (self.lacks_last_line_end and count == len(self.ends))
        return _Cursor(self.start.offset + int(self.ends[count - 1]), self.start.lines + line_ends)


def _read_lines(path: Path, start: _Cursor, nbytes: int, partition: int) -> _Lines | None:
    """Read whole lines of about `nbytes` in all. Return None at the end of the file."""
    with path.open("rb") as stream:
        stream.seek(start.offset)
        block = stream.read(nbytes - 1) + (rest := stream.readline(_LONGEST_LINE))
    if len(rest) == _LONGEST_LINE:
        raise DataError(f"has a line of over {_LONGEST_LINE // 2**20} MiB. Each line must be one message.")
    if not block:
        return None
    ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
    if is_open := not block.endswith(b"\n"):
        ends = np.append(ends, len(block))
    text = block.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    values = pc.split_pattern(pa.array([text], pa.large_binary()), "\n").flatten()[: len(ends)]
    keys = pa.nulls(len(values), values.type)
    if b"\t" in text:
        keys, values = pc.extract_regex(values, _PRINTED_FIELDS).flatten()
    is_null = pc.or_(pc.equal(values, b"null"), pc.equal(values, b""))
    values = pc.if_else(is_null, None, values) if is_null.true_count else values
    # A tombstone is lone if it does not follow its own delete, which compaction may have removed.
    repeats_key = np.append(False, as_mask(pc.equal(keys[1:], keys[:-1]).fill_null(False)))
    lone = np.flatnonzero(as_mask(is_null) & as_mask(pc.not_equal(keys, b"").fill_null(False)) & ~repeats_key)
    tombstones = dict(zip(lone.tolist(), keys.take(lone).to_pylist(), strict=True))
    partitions, offsets = np.full(len(ends), partition, np.int64), np.arange(len(ends)) + start.lines + 1
    messages = Messages(values, partitions, offsets, lambda index: keys[index].as_py() or None, tombstones)
    return _Lines(messages, start, ends, is_open)


class _Text(NamedTuple):
    """This file has been fetched and unpacked. It is kept until its last line has been read."""

    split: FileSplit
    path: Path
    start: _Cursor  # where its new lines begin
    resources: ExitStack


class _Piece(NamedTuple):
    """These lines of one file have been decoded."""

    pending: Pending
    split: FileSplit
    lines: _Lines
    run: MessageRun
    ends_file: bool


class ArchiveSource(FilesSource):
    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        self._texts: dict[str, _Text] = {}
        self._key_changes: set[int] | None = None

    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        self._begin(subscription)
        if not (pieces := self._next_pieces()):
            return None
        runs, log, truncate_below = assign_positions(self._log, [piece.run for piece in pieces], self.config)
        ended = tuple(piece.split.file.name for piece in pieces if piece.ends_file and piece.run.included.all())
        batch = replace(self._batch_of(runs), chunks=ended, truncate_below=truncate_below)
        batch = self._with_rewritten(batch, (piece.pending for piece in pieces))
        return replace(batch, checkpoint=self._checkpoint_after(pieces, log))

    sample = Source.sample  # batch by batch, since whole files may not fit in memory

    def replay(self, subscription: Subscription, rejected: Sequence[Rejected]) -> ChangeBatch:
        return self._batch_of([replayed_run(message_decoder(self.config, subscription.roles), rejected)])

    def lag(self, subscription: Subscription) -> int:
        return super().lag(subscription) + len(self._unfinished)

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        files, segment = self._taken_at(subscription, to)
        kept = {name for name, file in files.items() if file.content.sha256}
        rewound = {_partition_of(name) for name in self._load(subscription) if name not in kept}
        state = dict(zip(_LOG_STATE, self._log.rewound(rewound).dump(), strict=True))
        unfinished = {name: at for name, at in self._unfinished.items() if name in kept and to.startswith(AGAIN)}
        return self._taken.next_checkpoint(files, segment, alone=True, unfinished=unfinished, **state)

    def refresh(self) -> None:
        super().refresh()
        self._key_changes = None

    def close(self) -> None:
        while self._texts:
            self._texts.popitem()[1].resources.close()
        super().close()

    @property
    def _log(self) -> LogState:
        return LogState.load(*map(self._taken.state.get, _LOG_STATE))

    @property
    def _unfinished(self) -> dict[str, _Cursor]:
        return {name: _Cursor(*place) for name, place in self._taken.state.get("unfinished", {}).items()}

    def _batch_of(self, runs: Sequence[MessageRun]) -> ChangeBatch:
        return MessageSplit("its files", self.config, runs).batch(self.name)

    def _next_pieces(self) -> list[_Piece]:
        """Read each partition's share, up to a key change that was read only in half. Read more if that is nothing."""
        queues, scale = self._pending_by_partition(), 1
        while True:
            read = [self._read_partition(files, scale / len(queues)) for files in queues]
            everything = [piece for pieces, _ in read for piece in pieces]
            if not any(has_more for _, has_more in read):
                return everything
            halves = [half for number, (pieces, _) in enumerate(read) for half in self._halves(number, pieces, queues)]
            stops = find_stops(halves, set(), 0)
            kept = [piece for number, (pieces, _) in enumerate(read) for piece in _before(pieces, stops.get(number))]
            if kept or sum(piece.lines.ends[-1] for piece in everything) >= _GROWN_BYTES:
                return kept or everything
            scale *= 2

    def _halves(self, partition: int, pieces: Sequence[_Piece], queues: Sequence[list[ListedFile]]) -> Iterator[Half]:
        """Yield the halves of key changes. A half's offset counts the lines of the pieces."""
        first = 0
        for piece in pieces:
            for index, position, is_insert in possible_halves(piece.run.chunk):
                if self._key_changes is None:
                    self._key_changes = self._find_key_changes([file for files in queues for file in files])
                if position in self._key_changes:
                    yield Half(0, position, is_insert, partition, first + index)
            first += len(piece.lines.ends)

    def _find_key_changes(self, files: Sequence[ListedFile]) -> set[int]:
        """Read ahead, once a round, for the positions with both halves. Files lack the headers that would mark them."""
        deletes, inserts = array("q"), array("q")
        for pending in filter(None, map(self._pending, files)):
            with suppress(DataError):  # it is raised when that file's turn comes
                for piece in self._read_file(pending, sys.maxsize):
                    for _, position, is_insert in possible_halves(piece.run.chunk):
                        (inserts if is_insert else deletes).append(position)
        return set(inserts).intersection(deletes)

    def _pending_by_partition(self) -> list[list[ListedFile]]:
        files, unfinished = self._files(self._subscription), set(self._unfinished)
        if gone := unfinished.difference(file.name for file in files):
            raise DataError(
                f"{min(gone)}: was removed before all of it was taken. Put it back. To go on without the rest of it, "
                f"run `lakewright checkpoint {self._subscription.reader} --source {self.name} --to NEXT_FILE`."
            )
        pending = (unfinished - self._postponed).union(file.name for file in self._candidates())
        queues: dict[int, list[ListedFile]] = {}
        for file in files:
            if file.name in pending:
                queues.setdefault(_partition_of(file.name), []).append(file)
        return list(queues.values())

    def _read_partition(self, files: Sequence[ListedFile], share: float) -> tuple[list[_Piece], bool]:
        """Read a partition's share of a batch, and say whether the partition has more."""
        room, pieces = max(1, int((self.config.max_batch_size or _BATCH_BYTES) * share)), list[_Piece]()
        most_files = self.config.max_batch_files and max(1, int(self.config.max_batch_files * share))
        if most_files and files[0].name in self._unfinished:
            most_files += 1  # that file was counted when it was begun
        for pending in islice(filter(None, map(self._pending, files)), most_files):
            try:
                of_file = list(self._read_file(pending, room))
            except DataError as error:
                if not pending.file.has_changed():
                    raise DataError(f"{pending.file.name}: {error}") from error
            if pending.file.has_changed():
                self.postpone(self._subscription, pending.file.name)
                continue
            pieces += of_file
            if (room := room - sum(int(piece.lines.ends[-1]) for piece in of_file)) <= 0:
                break
        is_full = room <= 0 or sum(piece.ends_file for piece in pieces) == most_files
        return pieces, is_full and not (pieces[-1].ends_file and pieces[-1].split.file is files[-1])

    def _pending(self, file: ListedFile) -> Pending | None:
        pending = self._examine(file)
        if pending is None and file.name in self._unfinished:
            return Pending(file, Change.GROWN, self._recognizer.last_seen(file.name))
        return None if pending and pending.change == Change.WAITING else pending

    def _read_file(self, pending: Pending, room: int) -> Iterator[_Piece]:
        name, text = pending.file.name, self._open(*self._splits([pending]))
        split, decoder = text.split, message_decoder(self.config, self._subscription.roles)
        cursor = self._unfinished.get(name, text.start) if pending.change == Change.GROWN else text.start
        size = text.path.stat().st_size
        while room > 0 and (lines := _read_lines(text.path, cursor, min(room, _RUN_BYTES), _partition_of(name))):
            chunk, count = decoder(lines.messages), len(lines.ends)
            if lines.lacks_last_line_end and count - 1 in chunk.problems:
                raise DataError("its last line is no whole message. If it is still being written, run again later.")
            cursor, room = lines.cursor_after(count), room - int(lines.ends[-1])
            run = MessageRun(lines.messages, chunk, np.ones(count, np.bool_), partial(lines.locate, name))
            yield _Piece(pending, split, lines, run, cursor.offset >= size)
        if cursor.offset >= size:
            self._release(name)
            if not size or cursor == text.start:  # it has no new line, as an empty file that was compressed
                self._seen[name] = self._entries([pending], "")[name]._replace(content=split.content)

    def _open(self, split: FileSplit) -> _Text:
        name, encoding = split.file.name, self.config.encoding
        if (text := self._texts.get(name)) and (text.split.file.stamp, text.split.size) == (
            split.file.stamp,
            split.size,
        ):
            return text if split.bytes_taken else text._replace(start=_Cursor())
        self._release(name)
        with ExitStack() as resources:
            plain, start = resources.enter_context(split.on_disk(self._workspace)), _Cursor()
            if split.bytes_taken:
                with unpacked(plain, encoding, self._workspace, split.bytes_taken) as old, old.open("rb") as stream:
                    lines = sum(block.count(b"\n") for block in iter(lambda: stream.read(2**20), b""))
                    start = _Cursor(stream.tell(), lines)
            path = resources.enter_context(unpacked(plain, encoding, self._workspace))
            self._texts[name] = _Text(split, path, start, resources.pop_all())
        return self._texts[name]

    def _release(self, name: str) -> None:
        if text := self._texts.pop(name, None):
            text.resources.close()

    def _checkpoint_after(self, pieces: Sequence[_Piece], log: LogState) -> Checkpoint:
        segment, unfinished = self._taken.new_segment(), self._unfinished
        added = self._seen | self._entries(list({p.pending.file.name: p.pending for p in pieces}.values()), segment)
        for _, split, lines, run, ends_file in pieces:
            added[split.file.name] = added[split.file.name]._replace(content=split.content)
            unfinished[split.file.name] = lines.cursor_after(int(run.included.sum()))
            if ends_file and run.included.all():
                del unfinished[split.file.name]
        state = {"unfinished": unfinished, **dict(zip(_LOG_STATE, log.dump(), strict=True))}
        return self._taken.next_checkpoint(added, segment, alone=False, **state)


def _before(pieces: Sequence[_Piece], stop: Half | None) -> Iterator[_Piece]:
    """Yield the pieces with only the lines before `stop` included."""
    count = stop.offset if stop else sys.maxsize
    for piece in pieces:
        if count > 0:
            yield piece._replace(run=replace(piece.run, included=np.arange(len(piece.lines.ends)) < count))
        count -= len(piece.lines.ends)


def _partition_of(name: str) -> int:
    found = _PARTITION.search(name)
    return int(found[1] or found[2]) if found else 0
