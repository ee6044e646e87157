"""Decoded messages as a batch of changes, whether a topic or an archive of it brought them.

Beside its data, a row of such a batch has these columns:

    SEQUENCE             its message's place in the batch, since rows are grouped by their schemas
    PARTITION            its message's partition, where only offsets may order a key's messages
    HUDI_DELETE_MARKER   whether it deletes its key                      (change logs only)
    LOG_POSITION         its position in the log: see `LogState.after`   (change logs only)
    UNCHANGED            the columns that it has no value for            (change logs only)
    TRANSACTION          its transaction, if that may defer its keys     (change logs only)
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from lakewright.config.source import LOAD_POSITION, POSITION, SourceConfig
from lakewright.execution.batches import Mask, Positions
from lakewright.schema.hints import NAMES, TRANSACTION, UNCHANGED, names_in
from lakewright.schema.names import fold
from lakewright.sources.codecs.debezium.ambiguity import ambiguity
from lakewright.sources.codecs.debezium.changes import DecodedChanges
from lakewright.sources.codecs.debezium.positions import LogState, Placed
from lakewright.sources.codecs.debezium.spellings import SAY_THE_ENCODING
from lakewright.sources.codecs.messages import DecodedMessages, MessageDecoder, Messages
from lakewright.sources.rows import NOTE_PREFIX, Known, Part, Rejected
from lakewright.sources.source import ChangeBatch, Split, SplitContents

SEQUENCE = f"{NOTE_PREFIX}number"
PARTITION = f"{NOTE_PREFIX}partition"
LOG_POSITION = f"{NOTE_PREFIX}log_position"

_LEAST_ROWS_APART = 8_192


@dataclass(frozen=True)
class MessageRun:
    """Messages that were decoded together. `locate` says where the message at an index is, for people."""

    messages: Messages
    chunk: DecodedMessages
    included: Mask  # a batch may end before the run does
    locate: Callable[[int], str]
    only_row: dict[int, int] = field(default_factory=dict)  # in a replay, the one row wanted of a message of many
    placed: Placed | None = None  # where a change log's messages stand

    def rejected(self, index: int, reason: str = "", row: int | None = None) -> Rejected:
        """Return the message with all that a replay needs. `row` counts among the rows of a message of many."""
        messages, position = self.messages, self.locate(index)
        context = {"partition": int(messages.partitions[index]), "offset": int(messages.offsets[index])}
        raw = messages.values[index].as_py() or b""
        if isinstance(self.chunk, DecodedChanges) and index in self.chunk.tombstone_keys:
            raw, context["tombstone"] = self.chunk.tombstone_keys[index], True
        if self.placed:
            context |= {"shift": int(self.placed.shifts[index]), "reached": int(self.placed.reached[index])}
        if index in self.only_row:
            context["row"] = self.only_row[index]
        elif row is not None:
            position, context["row"] = f"{position}, row {row + 1}", row
        return Rejected(position, raw, reason, json.dumps(context).encode())


@dataclass(frozen=True)
class MessageSplit(Split):
    """This split has all the messages of a batch, in memory. Errors about its rows start with `name`."""

    name: str
    config: SourceConfig
    runs: Sequence[MessageRun]
    reservation: object = None  # its share of memory, which is held for as long as the split lives

    def batch(self, stream: str) -> ChangeBatch:
        """Return the batch that this split makes, with no checkpoint yet."""
        notes = {SEQUENCE: pa.int64()}
        if self.config.is_change_stream:
            notes |= {LOG_POSITION: pa.int64(), UNCHANGED: NAMES}
        if self.config.format == "debezium":
            notes[TRANSACTION] = pa.int64()
        if self.config.kafka and not self.config.kafka.keys_may_move:
            notes[PARTITION] = pa.int64()
        return ChangeBatch(stream, [self], notes=tuple(pa.schema(notes)))

    def read(self, known: Known) -> SplitContents:
        """Join the rows of each schema in one part, since a part has a fixed cost."""
        groups: dict[tuple[bytes, bool], list[pa.Table]] = {}
        unreadable, absent = [], set[str]()
        for run, first in zip(self.runs, self._first_numbers, strict=False):
            problems = dict(run.chunk.problems)
            for rows in _numbered_rows(run, first, known, problems):
                groups.setdefault((rows.schema.serialize().to_pybytes(), run.chunk.is_text), []).append(rows)
                absent.update(names_in(rows[UNCHANGED]) if UNCHANGED in rows.column_names else ())
            unreadable += [run.rejected(index, problems[index]) for index in sorted(problems) if run.included[index]]
        parts = [self._part(_joined(tables), is_text) for (_, is_text), tables in groups.items()]
        typed = {*known, *map(fold, self.config.time_formats)}
        untyped = (column for _, chunk in self.changes for column in chunk.untyped() if fold(column[0]) not in typed)
        ambiguities = {fold(name): reason for name, texts in untyped if (reason := ambiguity(name, texts))}
        for column in (column for tables in groups.values() for column in tables[0].schema if self.changes):
            if column.type == pa.string() and known.get(name := fold(column.name)) == pa.binary():
                ambiguities[name] = (
                    f"column {column.name!r} holds bytes, and its messages have text. {SAY_THE_ENCODING}"
                )
        return SplitContents(parts, unreadable, ambiguities, absent)

    @property
    def changes(self) -> list[tuple[MessageRun, DecodedChanges]]:
        """These are the runs of Debezium's events."""
        return [(run, run.chunk) for run in self.runs if isinstance(run.chunk, DecodedChanges)]

    @cached_property
    def _first_numbers(self) -> Positions:
        return np.cumsum([0, *(len(run.included) for run in self.runs)])

    def _part(self, rows: pa.Table, is_text: bool) -> Part:
        numbers = rows[SEQUENCE].to_numpy()
        return Part.of(self.name, rows, is_text=is_text, origin=partial(self._origin, numbers, _row_ordinals(numbers)))

    def _origin(self, numbers: Positions, ordinals: Positions, row: int) -> Rejected:
        number = numbers[row]
        place = int(np.searchsorted(self._first_numbers, number, side="right")) - 1
        row_in_message = int(ordinals[row]) if ordinals[row : row + 2].any() else None
        return self.runs[place].rejected(int(number - self._first_numbers[place]), row=row_in_message)


def assign_positions(
    log: LogState, runs: Sequence[MessageRun], config: SourceConfig
) -> tuple[list[MessageRun], LogState, int]:
    """Give a change log's rows their positions. Also return the log's next state, and a new truncate's or 0."""
    if not (logs := [run.chunk.log for run in runs if isinstance(run.chunk, DecodedChanges)]):
        return list(runs), log, 0
    included = np.concatenate([run.included for run in runs])
    events, partitions = np.concatenate(logs), np.concatenate([run.messages.partitions for run in runs])
    if not config.applies_truncates:
        events["op"][events["op"] == b"t"] = b""
    chosen = slice(None) if included.all() else included
    after, placed = log.after(events[chosen], partitions[chosen])
    # A message that the batch leaves out is given any other's place.
    places, ends = np.maximum(np.cumsum(included) - 1, 0), np.cumsum([len(each) for each in logs])
    found = (placed.take(places[end - len(run.included) : end]) for run, end in zip(runs, ends, strict=True))
    runs = [
        replace(run, placed=own, included=run.included & ~own.is_skipped) for run, own in zip(runs, found, strict=True)
    ]
    return runs, after, after.truncate.position if after.truncate.position > log.truncate.position else 0


def replayed_run(decoder: MessageDecoder, rejected: Sequence[Rejected]) -> MessageRun:
    """Decode quarantined messages again, which undoes `MessageRun.rejected`."""
    ordered = sorted(((json.loads(each.context), each) for each in rejected), key=lambda pair: pair[0]["offset"])
    tombstones = {index: each.raw for index, (context, each) in enumerate(ordered) if context.get("tombstone")}
    values = [None if context.get("tombstone") else each.raw for context, each in ordered]
    partitions, offsets = np.array([(context["partition"], context["offset"]) for context, _ in ordered], np.int64).T
    messages = Messages(pa.array(values, pa.large_binary()), partitions, offsets, lambda _: None, tombstones)
    chunk = decoder(messages)
    placed = _placed_again(chunk, [context for context, _ in ordered]) if isinstance(chunk, DecodedChanges) else None
    only_row = {index: context["row"] for index, (context, _) in enumerate(ordered) if "row" in context}
    included = np.ones(len(ordered), np.bool_)
    return MessageRun(messages, chunk, included, lambda at: ordered[at][1].position, only_row, placed)


def _placed_again(chunk: DecodedChanges, contexts: Sequence[dict[str, int]]) -> Placed:
    """Release 0.1.0 set aside every change that has no position, so those have only their offsets."""
    shifts, reached = np.array([(each.get("shift", 0), each.get("reached", each["offset"] + 1)) for each in contexts]).T
    positions = np.where(chunk.log["position"] > 0, chunk.log["position"] + shifts, reached)
    # What a snapshot's row replaced is no longer known, and the lowest position overwrites nothing newer.
    positions[chunk.log["op"] == b"r"] = LOAD_POSITION
    return Placed(positions, shifts, reached, np.zeros_like(positions), *np.zeros((3, len(positions)), np.bool_))


def _numbered_rows(run: MessageRun, first: int, known: Known, problems: dict[int, str]) -> Iterator[pa.Table]:
    """Yield the included rows of a run, with the columns that this module adds."""
    positions = run.placed.positions if run.placed else run.chunk.positions
    for indexes, rows in run.chunk.rows(known, problems):
        notes = {SEQUENCE: indexes + first, PARTITION: run.messages.partitions[indexes]}
        if positions is not None:
            notes |= {POSITION: np.maximum(positions[indexes], 0), LOG_POSITION: positions[indexes]}
        if run.placed:
            notes[TRANSACTION] = np.ma.masked_equal(run.placed.transactions[indexes], 0)
        # A message has no say in our own columns, even if it was copied from another table of ours.
        ours = [name for name in rows.column_names if fold(name).startswith(NOTE_PREFIX)]
        rows = rows.drop_columns([name for name in ours if name != UNCHANGED or not run.placed])
        for name, values in notes.items():
            rows = rows.append_column(name, pa.array(values, pa.int64()))
        wanted = run.included[indexes]
        if run.only_row:
            only = np.array([run.only_row.get(index, -1) for index in range(len(run.included))])[indexes]
            wanted = wanted & ((only < 0) | (only == _row_ordinals(indexes)))
        if (rows := rows if wanted.all() else rows.filter(wanted)).num_rows:
            yield rows


def _joined(tables: Sequence[pa.Table]) -> pa.Table:
    """A run of large messages has few rows, and converting each chunk of a table has a fixed cost."""
    rows = pa.concat_tables(tables)
    return rows.combine_chunks() if rows.num_rows < _LEAST_ROWS_APART * len(tables) else rows


def _row_ordinals(messages: Positions) -> Positions:
    """Number each row within its message, from zero. A message's rows are neighbours."""
    rows = np.arange(len(messages))
    return np.asarray(rows - np.maximum.accumulate(np.where(np.diff(messages, prepend=-1) != 0, rows, 0)))
