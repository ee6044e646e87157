"""The work on some splits of a batch, for one table. A task runs in this process, or pickled on a cluster's worker."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakewright.cdc.origins import topic_origins
from lakewright.config.project import TableConfig
from lakewright.config.source import POSITION, SourceConfig
from lakewright.errors import ConfigError, DataError, InputError
from lakewright.execution.batches import flat, replacing
from lakewright.execution.splits import OutOfReachError
from lakewright.ingest.conversion import RowConverter
from lakewright.ingest.quarantine.bad_rows import NewColumnError
from lakewright.ingest.quarantine.rejects import Rejects
from lakewright.ingest.transform import query as transform
from lakewright.ingest.transform.lineage import columns_worked_on
from lakewright.ingest.transform.lookups import digest_of_lookups
from lakewright.ingest.typing.samples import Sample, SchemaOutgrownError
from lakewright.schema.cast import null_mask, offsets_of
from lakewright.schema.hints import NAMES, ORIGIN, UNCHANGED
from lakewright.schema.meta import nullable
from lakewright.schema.names import by_folded_name, fold
from lakewright.sources.messages import LOG_POSITION, PARTITION, SEQUENCE
from lakewright.sources.rows import Known, Rejected
from lakewright.sources.source import Split, SplitContents


class UntypedColumnError(Exception):
    """The split with this number has a column that the schema lacks, and whose type must be inferred."""

    def __init__(self, split: int, part: str, cause: NewColumnError) -> None:
        super().__init__(split, part, cause)
        self.split, self.part, self.cause = split, part, cause


@dataclass
class ReadReport:
    """What a task found beside its rows. Only the whole batch's counts can say whether too many rows are bad."""

    reject_calls: list[Callable[[Rejects], None]] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    error: Exception | None = None

    def add_to(self, rejects: Rejects) -> None:
        """Count this task's rows as the next of the batch, and then raise its error."""
        for call in self.reject_calls:
            call(rejects)
        if self.error:
            raise self.error


@dataclass
class SampleReport:
    samples: list[Sample | InputError]
    ambiguities: dict[str, str]
    first_unreadable: Rejected | None


@dataclass(frozen=True)
class ReadTask:
    """Turns neighbouring splits into rows of `schema`."""

    table: TableConfig
    source: SourceConfig
    schema: pa.Schema
    stream: str
    notes: Sequence[pa.Field]
    splits: Sequence[Split] = ()
    first_split: int = 0  # the number of its first split in the batch
    limits_rejects: bool = False
    # A worker needs these for a transform: the digest of the files that it reads, and the variables in its text.
    lookups: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def nbytes(self) -> int:
        return sum(split.nbytes for split in self.splits)

    @property
    def written_schema(self) -> pa.Schema:
        """The table's columns, and those that tell a write more about its rows."""
        return self._with_hints(pa.schema([*nullable(self.schema), *self.notes]).empty_table()).schema

    def check_reach(self) -> None:
        query = self.source.transform
        if query and not self.lookups:
            raise OutOfReachError("its `transform` computes a path, or names a file that cannot be read")
        if not all(split.is_in_reach() for split in self.splits):
            raise OutOfReachError("a worker does not find the same files at their paths")
        if query and digest_of_lookups(query, self.source.folder) != self.lookups:
            raise OutOfReachError("a worker lacks a file that its `transform` reads, or has another version of it")
        transform.hide_in_errors(self.variables)

    def read(self) -> Generator[pa.Table, None, ReadReport]:
        report = ReadReport()
        # The first task's counts are the batch's so far, so it can stop early on input that is all bad.
        rejects = _RecordingRejects(self.source if self.limits_rejects and not self.first_split else None, report)
        try:
            report.digests = yield from self.rows(rejects)
        except (InputError, SchemaOutgrownError, UntypedColumnError) as error:
            report.error = error
        return report

    def rows(self, rejects: Rejects) -> Generator[pa.Table, None, dict[str, str]]:
        """Yield the rows in their order of arrival. Return the digests of the splits."""
        digests: dict[str, str] = {}
        with RowConverter(self.table, self.source) as converter:
            for number, split in enumerate(self.splits, self.first_split):
                try:
                    tables = self._converted(converter, number, split, rejects)
                    yield from map(self._with_hints, _in_sequence(tables) if self._has_note(SEQUENCE) else tables)
                except (DataError, UntypedColumnError):
                    split.finish()  # input that changed under us is no error of its own
                    raise
                digests |= split.finish()
        return digests

    def sample(self, is_on_worker: bool = False) -> SampleReport:
        if is_on_worker:
            self.check_reach()
        contents = [split.read(self._known_types()) for split in self.splits]
        with RowConverter(self.table, self.source) as converter:
            samples = list(converter.samples((part for each in contents for part in each.parts), self.schema))
        ambiguities = {name: reason for each in contents for name, reason in each.ambiguities.items()}
        return SampleReport(samples, ambiguities, next((bad for each in contents for bad in each.unreadable), None))

    def _converted(self, converter: RowConverter, number: int, split: Split, rejects: Rejects) -> Iterator[pa.Table]:
        contents = split.read(self._known_types())
        self._check_contents(contents)
        for rejected in contents.unreadable:
            rejects.add(rejected)
        for part in contents.parts:
            try:
                yield from converter.convert(part, self.schema, rejects, self.notes)
            except NewColumnError as error:
                raise UntypedColumnError(number, part.name, error) from None

    def _known_types(self) -> Known:
        stored = by_folded_name(self.table.columns) | {fold(column.name): column.type for column in self.schema}
        # What a transform makes of a column says nothing of how the database's log spelt it.
        if self.source.transform and self._has_note(LOG_POSITION):
            worked_on = columns_worked_on(self.source.transform)
            stored = {name: kind for name, kind in stored.items() if name not in worked_on}
        return stored | by_folded_name(self.source.columns)

    def _check_contents(self, contents: SplitContents) -> None:
        if contents.ambiguities:
            raise ambiguity_error(contents.ambiguities)
        query = self.source.transform
        if query and contents.absent and (names := columns_worked_on(query).intersection(contents.absent)):
            raise ConfigError(
                f"an update left out the large, unchanged value of {min(names)!r}, which its `transform` works on. "
                "Have the transform only select or exclude that column. To have it in later updates, set the "
                "table's REPLICA IDENTITY to FULL."
            )

    def _has_note(self, name: str) -> bool:
        return any(note.name == name for note in self.notes)

    def _with_hints(self, rows: pa.Table) -> pa.Table:
        """Turn the source's notes into the columns that a write understands."""
        if self._has_note(PARTITION):
            origins = topic_origins(self.stream, flat(rows[PARTITION]).fill_null(0).to_numpy())
            rows = rows.append_column(ORIGIN, pa.array(origins, pa.int64())).drop_columns(PARTITION)
        if self._has_note(LOG_POSITION):
            rows = rows.drop_columns([POSITION] if POSITION in rows.column_names else [])
            rows = rows.rename_columns({LOG_POSITION: POSITION})
            rows = replacing(rows, {UNCHANGED: _spelt_as(flat(rows[UNCHANGED]), rows.column_names)})
        return rows.drop_columns(SEQUENCE) if self._has_note(SEQUENCE) else rows

    def over(self, splits: Sequence[Split], first_split: int) -> "ReadTask":
        return replace(self, splits=splits, first_split=first_split)


def ambiguity_error(ambiguities: Mapping[str, str]) -> ConfigError:
    return ConfigError(*ambiguities.values())


class _RecordingRejects(Rejects):
    def __init__(self, source: SourceConfig | None, report: ReadReport) -> None:
        super().__init__(source)
        self._calls = report.reject_calls

    def count_read(self, rows: int) -> None:
        self._calls.append(partial(Rejects.count_read, rows=rows))
        super().count_read(rows)

    def add(self, rejected: Rejected, *, is_counted: bool = False) -> None:
        self._calls.append(partial(Rejects.add, rejected=rejected, is_counted=is_counted))
        super().add(rejected, is_counted=is_counted)


def _in_sequence(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Restore the order of messages, which come grouped by their schemas. They are all in memory already."""
    if held := list(tables):
        rows = pa.concat_tables(held)
        held.clear()
        if (np.diff(flat(rows[SEQUENCE]).fill_null(0).to_numpy()) < 0).any():
            rows = rows.sort_by(SEQUENCE)
        yield rows


def _spelt_as(lists: pa.Array, columns: list[str]) -> pa.Array:
    """Return lists of folded names with each name as the table spells it."""
    folded = lists.flatten()
    names = pa.array(columns).take(pc.index_in(folded, pa.array(map(fold, columns), pa.string())))
    return pa.ListArray.from_arrays(offsets_of(lists), pc.coalesce(names, folded), NAMES, mask=null_mask(lists))
