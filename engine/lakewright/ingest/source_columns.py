"""A table remembers which columns each source has carried, so that one which vanishes is noticed.

The record is kept among the checkpoints, so that it commits with its rows, and is restored and migrated with them.
"""

import json
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import pyarrow as pa

from lakewright.commit.checkpoints import OWN_PREFIX, CheckpointMove
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.format.instants import AFTER_EVERY_TIME
from lakewright.ingest.carried import NEVER, Run, listed_renames
from lakewright.ingest.typing.spellings import Spellings
from lakewright.schema.absent import absent_paths, path_and_parents
from lakewright.schema.renames import Renames, as_spelt, folded_paths
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline
from lakewright.sources.rows import NOTE_PREFIX

_PREFIX = f"{OWN_PREFIX}columns:"
_SETS = ("carried", "absent", "omitted", "returned", "nulled")


class RowPosition(NamedTuple):
    """This is so many rows into the input of a source's first write after a commit."""

    after: str
    row: int


@dataclass(frozen=True)
class SourceColumns:
    """All columns go by their folded paths."""

    source: str
    text: str | None = None  # as it is stored
    carried: frozenset[str] = frozenset()  # at any time
    absent: frozenset[str] = frozenset()  # of those, what its latest rows do not have
    omitted: frozenset[str] = frozenset()  # or what they only leave out as null
    returned: frozenset[str] = frozenset()  # listed as dropped, and carried again after it had gone
    nulled: frozenset[str] = frozenset()  # sent as null by rows that lacked a column of the table
    changed_at: Mapping[str, RowPosition] = field(default_factory=dict)  # where each last came or went

    @classmethod
    def read(cls, snapshot: Snapshot, source: str) -> Self:
        return cls._among(snapshot.timeline.extra_metadata.checkpoints, source)

    @classmethod
    def _among(cls, checkpoints: Mapping[str, str], source: str) -> Self:
        if (text := checkpoints.get(_PREFIX + source)) is None:
            return cls(source)
        stored = json.loads(text)
        carried, absent, omitted, returned, nulled = (frozenset(stored.get(name, ())) for name in _SETS)
        changed_at = {path: RowPosition(*each) for path, each in stored.get("changed_at", {}).items()}
        return cls(source, text, carried, absent, omitted, returned, nulled, changed_at)

    @classmethod
    def expected(cls, snapshot: Snapshot, config: TableConfig, source: str) -> Self:
        """A table's only source should begin with the columns that the table has, unless they are only declared."""
        if (known := cls.read(snapshot, source)).text or list(config.sources) != [source]:
            return known
        paths = data_paths(snapshot.schema, config) - folded_paths(pa.schema(config.columns))
        return replace(known, carried=paths | cls.read(snapshot, INITIAL_LOAD).carried)

    def taken_from(self, dropped: Set[str], runs: Sequence[Run] = ()) -> dict[str, int]:
        """Return the first split in which each dropped column's name is a new column's: one after it has gone."""
        gone = set(dropped & (self.absent | self.omitted | self.returned))
        first = dict.fromkeys(gone, 0)
        for run in _in_order(runs) if dropped else ():
            if run.paths is not None:
                first = dict.fromkeys(gone & run.paths, run.split) | first
                gone |= dropped - run.paths
        return first

    def after(
        self, runs: Sequence[Run], config: TableConfig, renames: Renames, schema: pa.Schema, last_commit: str
    ) -> Self:
        """Return the record once these rows follow `last_commit` into a table that then has `schema`."""
        # A column that has been empty so far is not in the table, but may have taken another's place.
        given = {path for run in runs if not run.omits_nulls for path in run.paths or ()}
        waiting = {path for path in given - folded_paths(schema) if not path.startswith(NOTE_PREFIX)}
        followed = data_paths(schema, config) | renames.dropped | waiting
        carried = frozenset(map(renames.new_path, self.carried)) & followed
        absent, omitted, returned = self.absent & carried, self.omitted & followed, self.returned & renames.dropped
        changed_at, row = {path: each for path, each in self.changed_at.items() if path in carried}, 0
        nulled, runs = self.nulled & followed, _in_order(runs)
        for number, run in enumerate(runs):
            if run.paths is not None:
                paths = run.paths & followed
                returned |= paths & renames.dropped & (absent | omitted)
                if run.omits_nulls:
                    absent, omitted = absent - paths, (carried | renames.dropped) - paths
                else:
                    lacking = (carried | renames.dropped) - paths
                    if changed := (lacking ^ absent) | (paths - carried if carried else set()):
                        # Where messages of two schemas alternate, only the next commit is surely later.
                        is_mixed = row and run.last_message is not None and _overlap(runs[:number], runs[number:])
                        changed_at |= dict.fromkeys(changed, RowPosition(last_commit, NEVER if is_mixed else row))
                    if followed - paths:
                        nulled |= run.nulls & followed
                    if lacking:  # a value that is left out under a new name is still under the old one
                        changed_at |= dict.fromkeys(run.unchanged & paths, RowPosition(last_commit, NEVER))
                    absent, omitted, returned = lacking, frozenset(), returned - lacking
                carried |= paths | absent
            row += run.rows
        return replace(
            self,
            carried=carried,
            absent=absent,
            omitted=omitted,
            returned=returned,
            nulled=nulled,
            changed_at=changed_at,
        )

    def moves(self) -> list[CheckpointMove]:
        record = {name: sorted(getattr(self, name)) for name in _SETS} | {"changed_at": dict(self.changed_at)}
        text = json.dumps({name: each for name, each in record.items() if each}, sort_keys=True, separators=(",", ":"))
        return [] if text == (self.text or "{}") else [CheckpointMove(_PREFIX + self.source, self.text, text)]

    def superseded(self, snapshot: Snapshot, renames: Renames) -> dict[str, tuple[str, int]]:
        """Return for each renamed column that has vanished the commit and row from which the new name stood for it."""
        found = {}
        for old in self.absent & self.changed_at.keys() & renames.names.keys() & folded_paths(snapshot.schema):
            if (new := renames.new_path(old)) in self.carried - self.absent:
                position, path = max((self.changed_at.get(path, self.changed_at[old]), path) for path in (old, new))
                found[old] = self._commit_and_row(snapshot.timeline, path, position)
        return found

    def _commit_and_row(self, timeline: Timeline, path: str, position: RowPosition) -> tuple[str, int]:
        """Find the commit that first recorded a position. A migration's has the record too, but not the same rows."""
        timeline = timeline.with_archive_since(position.after)
        for time in sorted(time for time in timeline.commits if time > position.after):
            commit = timeline.metadata(timeline.commits[time])
            checkpoints = commit.extra_metadata.checkpoints if commit.extra_metadata else {}
            if self._among(checkpoints, self.source).changed_at.get(path) == position:
                is_that_write = commit.summary.operation == "upsert" and timeline.get(position.after or time)
                return time, position.row if is_that_write else NEVER
        return AFTER_EVERY_TIME, NEVER


def vanished_columns(snapshot: Snapshot, config: TableConfig) -> dict[str, list[str]]:
    """Return by source the table's columns that it no longer carries, and whose fate the project file does not say."""
    renames, found = listed_renames(config, Spellings.of(snapshot)), {}
    for source in config.sources or [INITIAL_LOAD]:
        if absent := SourceColumns.read(snapshot, source).absent:
            absent &= data_paths(snapshot.schema, config)
            settled = renames.dropped | {path for path in absent if renames.new_path(path) != path}
            outermost = (path for path in absent if absent.isdisjoint(path_and_parents(path)[1:]))
            if paths := sorted(path for path in outermost if settled.isdisjoint(path_and_parents(path))):
                found[source] = [as_spelt(snapshot.schema, path) for path in paths]
    return found


def returned_columns(snapshot: Snapshot, config: TableConfig) -> frozenset[str]:
    """Return the paths under `dropped` that a source has given to a new column since."""
    records = (SourceColumns.read(snapshot, source) for source in (INITIAL_LOAD, *config.sources))
    dropped = listed_renames(config, Spellings.of(snapshot)).dropped
    return frozenset(path for each in records for path in each.returned if path in dropped)


def data_paths(schema: pa.Schema, config: TableConfig) -> frozenset[str]:
    """Leave out our own columns and the delete markers. Keys and ordering values are required anyway."""
    roles = {*config.contract.key, *config.contract.ordering}
    return frozenset(folded_paths(map(schema.field, set(absent_paths(schema, (), config.contract)) - roles)))


def never_null(snapshot: Snapshot, config: TableConfig, renames: Renames) -> frozenset[str]:
    """Return the paths that sources have carried, and under which none has sent a null in place of another column."""
    records = [SourceColumns.read(snapshot, source) for source in (INITIAL_LOAD, *config.sources)]
    nulled = {renames.new_path(path) for each in records for path in each.nulled if path not in renames.names}
    return frozenset(path for each in records for path in each.carried) - nulled


def _overlap(earlier: Sequence[Run], later: Sequence[Run]) -> bool:
    last = max(run.last_message or 0 for run in earlier)
    return any(run.first_message is not None and run.first_message < last for run in later)


def _in_order(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: (run.split, run.last_message or 0))
