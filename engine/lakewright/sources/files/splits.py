"""Reads a batch of files on a cluster's workers, with the outcome that reading them in order here would have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Self

import pyarrow as pa

from lakewright.config.project import TableConfig
from lakewright.config.source import SourceConfig
from lakewright.config.table import TablePolicy
from lakewright.errors import InputError
from lakewright.execution.cluster import Cluster
from lakewright.execution.spool import Spool
from lakewright.execution.threads import Executor
from lakewright.ingest.decoder import Decoder
from lakewright.ingest.quarantine.rejects import Rejected, Rejects, TooManyRejectsError
from lakewright.ingest.transform import query as transform
from lakewright.ingest.transform.lookups import digest_of_lookups
from lakewright.ingest.typing.samples import Sample, merge_samples
from lakewright.sources.files.listing import LocalFile
from lakewright.sources.files.new_files import NewFile, part_of
from lakewright.sources.source import InferredSchema, OutgrownError
from lakewright.write.dispatch import Dispatcher
from lakewright.write.splits import OutOfReachError, Stager, in_shares
from lakewright.write.stage import Chunk


class _Recorded(Rejects):
    """Only the whole batch's counts can say whether too many rows are bad, so these are played back in order."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[Rejects], None]] = []

    def saw(self, rows: int) -> None:
        self.calls.append(partial(Rejects.saw, rows=rows))
        super().saw(rows)

    def add(self, rejected: Rejected, *, was_seen: bool = False) -> None:
        self.calls.append(partial(Rejects.add, rejected=rejected, was_seen=was_seen))
        super().add(rejected, was_seen=was_seen)


@dataclass
class _Outcome:
    files: Sequence[NewFile]  # with what reading them has shown
    rejects: list[Callable[[Rejects], None]]
    chunks: list[Chunk] = field(default_factory=list)
    error: Exception | None = None


@dataclass(frozen=True)
class FilesApart:
    table: TableConfig
    source: SourceConfig
    variables: Mapping[str, str] = field(repr=False)  # those in its transform, which no error may quote
    lookups: str | None  # the digest of the files that its transform reads

    @classmethod
    def of(cls, table: TableConfig, source: SourceConfig) -> Self:
        lookups = digest_of_lookups(source.transform, source.folder) if source.transform else None
        if source.transform and not lookups:
            raise OutOfReachError("its `transform` computes a path, or names a file that cannot be read")
        # The rest may hold the passwords of other systems.
        sources = {source.name: source} if source.name in table.sources else {}
        needed = replace(
            table, policy=TablePolicy(), initial_load=None, sources=sources, verify=None, catalog=None, executor=None
        )
        return cls(needed, source, transform.variables_in(source.transform or ""), lookups)

    def survey(self, files: Sequence[NewFile], cluster: Cluster) -> InferredSchema:
        shares = in_shares(files, lambda file: file.listed.stamp.size, cluster.min_size)
        return merge_samples(chain.from_iterable(cluster.stream(partial(self._glances, share) for share in shares)))

    def shares(
        self, files: Sequence[NewFile], schema: pa.Schema, rejects: Rejects, stager: Stager, dispatcher: Dispatcher
    ) -> Iterator[list[Chunk]]:
        shares = list(in_shares(files, lambda file: file.listed.stamp.size, dispatcher.min_size))
        job, done = partial(self._stage, schema, stager, dispatcher.scratch), 0
        for share, outcome in zip(shares, dispatcher.stream(partial(job, share) for share in shares), strict=True):
            done += len(share)
            if outcome.error and not isinstance(outcome.error, TooManyRejectsError) and files[done:]:
                # A new column's type must suit the later files too.
                (outcome,) = dispatcher.stream([partial(job, share, files[done:])])
            for file, as_read in zip(share, outcome.files, strict=True):
                file.listed, file.sha256 = as_read.listed, as_read.sha256
            for call in outcome.rejects:
                call(rejects)
            if outcome.error:
                raise outcome.error
            yield outcome.chunks

    def _prepare(self, files: Sequence[NewFile]) -> None:
        """On a worker. A transform may read the files beside the project's."""
        if any(isinstance(file.listed, LocalFile) and file.listed.has_changed() for file in files):
            raise OutOfReachError("a worker does not find the same files at their paths")
        if self.source.transform and digest_of_lookups(self.source.transform, self.source.folder) != self.lookups:
            raise OutOfReachError("a worker lacks a file that its `transform` reads, or has another version of it")
        transform.never_quote(self.variables)

    def _glances(self, files: Sequence[NewFile]) -> list[Sample | InputError]:
        self._prepare(files)
        with Decoder(self.table, self.source) as decoder:
            return list(decoder.glances(part_of(file, self.table, self.source) for file in files))

    def _stage(
        self, schema: pa.Schema, stager: Stager, spool: Spool, files: Sequence[NewFile], later: Sequence[NewFile] = ()
    ) -> _Outcome:
        self._prepare([*files, *later])
        rejects = _Recorded()
        outcome = _Outcome(files, rejects.calls)
        parts, later_parts = ([part_of(file, self.table, self.source) for file in some] for some in (files, later))
        try:
            with Decoder(self.table, self.source) as decoder:
                batches = decoder.rows(parts, schema, rejects, later=later_parts)
                outcome.chunks = stager.stage((pa.Table.from_batches([each]) for each in batches), spool, Executor(1))
        except (InputError, OutgrownError) as error:
            outcome.error = error
        return outcome
