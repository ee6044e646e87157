"""The files source: each file is taken once, and again only if its content changes."""

import hashlib
import logging
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import islice

import pyarrow as pa

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.choice import executor_of
from lakewright.ingest.decoder import Decoder
from lakewright.ingest.quarantine.rejects import Rejected, Rejects
from lakewright.merge.strategies import counts_repeats
from lakewright.sources.codecs import dms
from lakewright.sources.codecs.registry import can_hide_a_cut
from lakewright.sources.files.checkpoint import TakenFile, TakenFiles
from lakewright.sources.files.listing import ListedFile, LocalFile, list_files
from lakewright.sources.files.new_files import NewFile, part_of
from lakewright.sources.files.splits import FilesApart
from lakewright.sources.source import Batch, InferredSchema, ReadSideFile, SourceChangedError, moved_past
from lakewright.write.dispatch import Dispatcher
from lakewright.write.splits import OutOfReachError, Stager, warn_once_of_reading_here
from lakewright.write.stage import Chunk

LOAD_BATCH_BYTES = 16 * 2**30
INGEST_BATCH_BYTES = 256 * 2**20
SETTLE_SECONDS = 1.0

_log = logging.getLogger(__name__)


class FilesSource:
    def __init__(self, table: TableConfig, config: SourceConfig) -> None:
        self._table = table
        self.config = config
        self.only: frozenset[str] | None = None
        self._taken = TakenFiles(config.name)
        self._touched: dict[str, TakenFile] = {}
        self._left: set[str] = set()  # for the next round

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def files(self) -> list[ListedFile]:
        files = list_files(self.config, self._table.location)
        return sorted(files, key=lambda file: not self._is_load(file))

    def chunks(self, checkpoint: str | None, read_side_file: ReadSideFile) -> list[str]:
        return [file.name for file in self.files]

    def refresh(self) -> None:
        vars(self).pop("files", None)
        self._left = set()

    def next_batch(self, checkpoint: str | None, read_side_file: ReadSideFile) -> Batch | None:
        taken = self._load(checkpoint, read_side_file)
        files = self._first_batch(islice(self._new_files(taken), self.config.max_batch_files))
        if not files:
            return None

        def move() -> CheckpointMove:
            # The new stamps of files that were only touched ride along, so that they are not hashed again.
            added = self._touched | {file.listed.name: TakenFile(file.listed.stamp, file.sha256) for file in files}
            return self._taken.move(added, max(self._taken.position, *(file.position for file in files)))

        names = tuple(file.listed.name for file in files)
        rows, shares = partial(self._rows, files), partial(self._shares, files)
        return Batch(rows, move, names, is_load=self._is_load(files[0].listed), shares=shares, nbytes=_size(files))

    def survey(self) -> InferredSchema:
        files = self._first_batch(map(NewFile, self.files), mixed=True)
        executor = executor_of(self._table.executor)
        if executor.cluster and files and executor.ships(_size(files)):
            try:
                return FilesApart.of(self._table, self.config).survey(files, executor.cluster)
            except OutOfReachError as error:
                warn_once_of_reading_here(self._table.location, str(error))
        with Decoder(self._table, self.config) as decoder:
            return decoder.survey(part_of(file, self._table, self.config) for file in files)

    def committed(self, checkpoint: str) -> None:
        """No one watches files."""

    def lag(self, checkpoint: str | None, read_side_file: ReadSideFile) -> int:
        taken = self._load(checkpoint, read_side_file)
        unknown = self._unknown(taken)
        vacated = self._vacated(taken) if unknown else {}

        def looks_taken(file: ListedFile) -> bool:
            """Without reading it. No later commit of a load would record that an export was only copied."""
            before = taken.get(file.name)
            if before and before.stamp.size == file.stamp.size:
                return self.name == INITIAL_LOAD or before.stamp.mtime_ns == file.stamp.mtime_ns
            return file.stamp[:2] in vacated

        return sum(not looks_taken(file) for file in unknown)

    def describe(self, checkpoint: str | None, read_side_file: ReadSideFile) -> dict[str, object]:
        taken = self._load(checkpoint, read_side_file)
        last = next((file.name for file in reversed(self.files) if file.name in taken), None)
        return {"files_taken": len(taken), "last_file": last}

    def moved(self, checkpoint: str | None, read_side_file: ReadSideFile, to: str) -> CheckpointMove:
        taken = self._load(checkpoint, read_side_file)
        passed = moved_past([file.name for file in self.files], to)
        listed = {file.name for file in self.files}
        kept = {name: file for name, file in taken.items() if name not in listed and to != "earliest"}
        for file in self.files[:passed]:
            before = taken.get(file.name)
            is_same = before is not None and before.stamp == file.stamp
            kept[file.name] = before if before and is_same else TakenFile(file.stamp, _hashed(file, None)[0].sha256)
        return self._taken.move(kept, self._taken.position, alone=True)

    def replay(self, rejected: Sequence[Rejected]) -> Batch:
        return Batch(partial(Decoder.replayed, self._table, self.config, rejected), None)

    def close(self) -> None:
        self.refresh()
        self._taken = TakenFiles(self.name)
        self._touched = {}

    def _is_load(self, file: ListedFile) -> bool:
        return self.config.format == "dms" and dms.is_dms_load(file.name)

    def _load(self, checkpoint: str | None, read_side_file: ReadSideFile) -> Mapping[str, TakenFile]:
        if checkpoint != self._taken.checkpoint:
            self._touched = {}
        return self._taken.load(checkpoint, read_side_file)

    def _first_batch(self, files: Iterable[NewFile], mixed: bool = False) -> list[NewFile]:
        """A load is written differently from changes, so a batch holds one or the other."""
        room = self.config.max_batch_size or (LOAD_BATCH_BYTES if self.name == INITIAL_LOAD else INGEST_BATCH_BYTES)
        batch: list[NewFile] = []
        highest = self._taken.position
        for file in files:
            is_alike = mixed or not batch or self._is_load(file.listed) == self._is_load(batch[0].listed)
            if not is_alike or (batch and file.listed.stamp.size > room):
                break
            if self.config.format == "dms":
                file.position = dms.first_position(file.listed.name, highest)
                highest = max(highest, file.position)
            batch.append(file)
            room -= file.listed.stamp.size
        return batch

    def _unknown(self, taken: Mapping[str, TakenFile]) -> list[ListedFile]:
        """The files that are not as they were when last seen."""
        known = ((file, self._touched.get(file.name) or taken.get(file.name)) for file in self.files)
        return [file for file, before in known if not before or before.stamp != file.stamp]

    def _new_files(self, taken: Mapping[str, TakenFile]) -> Iterator[NewFile]:
        unknown = [file for file in self._unknown(taken) if file.name not in self._left]
        # All are sought first: a new file under the old name would erase what a renamed one is known by.
        vacated = self._vacated(taken) if unknown else {}
        for file in unknown:
            if isinstance(file, LocalFile) and file.stamp[:2] in vacated:
                sha256 = _hashed(file, None)[0].sha256
                if sha256 in vacated[file.stamp[:2]]:
                    self._touched[file.name] = TakenFile(file.stamp, sha256)
        for file in unknown:
            before = self._touched.get(file.name) or taken.get(file.name)
            if (before and before.stamp == file.stamp) or (self.only is not None and file.name not in self.only):
                continue
            if (new := _examine(file, before, can_hide_a_cut(file.name, self.config))) is None:
                self._leave(file)
            elif before and before.sha256 == new.sha256:
                self._touched[file.name] = TakenFile(file.stamp, new.sha256)
            elif before and not new.bytes_taken and counts_repeats(self._table.contract):
                raise DataError(
                    f"{file.name}: has changed since it was taken, and this table's merge rule would count its rows "
                    "twice. Restore or remove it, and put only the corrections in a file with a new name."
                )
            else:
                yield new

    def _vacated(self, taken: Mapping[str, TakenFile]) -> dict[tuple[int, ...], set[str]]:
        """The hashes of the files that have left their names, by the size and time that a rename keeps.

        The same rows written anew have another time.
        """
        listed = {file.name: file.stamp[:2] for file in self.files}
        vacated: dict[tuple[int, ...], set[str]] = {}
        for name, file in taken.items():
            if listed.get(name) != file.stamp[:2]:
                vacated.setdefault(file.stamp[:2], set()).add(file.sha256)
        return vacated

    def _leave(self, file: ListedFile) -> None:
        _log.warning("Table %r: %s is being written, and is left for the next run.", self._table.name, file.name)
        self._left.add(file.name)

    def _rows(self, files: list[NewFile], schema: pa.Schema, rejects: Rejects) -> Generator[pa.RecordBatch, None, None]:
        with self._unchanged(files), Decoder(self._table, self.config) as decoder:
            yield from decoder.rows([part_of(file, self._table, self.config) for file in files], schema, rejects)

    def _shares(
        self, files: list[NewFile], schema: pa.Schema, rejects: Rejects, stager: Stager, dispatcher: Dispatcher
    ) -> Iterator[list[Chunk]]:
        with self._unchanged(files):
            yield from FilesApart.of(self._table, self.config).shares(files, schema, rejects, stager, dispatcher)

    @contextmanager
    def _unchanged(self, files: list[NewFile]) -> Iterator[None]:
        try:
            yield
        except DataError:
            self._check_unchanged(files)
            raise
        self._check_unchanged(files)

    def _check_unchanged(self, files: Iterable[NewFile]) -> None:
        """The rows must be those of the bytes that the checkpoint describes."""
        changed = [file.listed for file in files if file.listed.has_changed()]
        for file in changed:
            self._leave(file)
        if changed:
            raise SourceChangedError(f"{changed[0].name} changed while it was read.")


def _size(files: Iterable[NewFile]) -> int:
    return sum(file.listed.stamp.size for file in files)


def _examine(file: ListedFile, before: TakenFile | None, needs_line_end: bool) -> NewFile | None:
    """None means that the file has changed since it was listed."""
    is_local = isinstance(file, LocalFile)
    if not (is_local or before):
        return NewFile(file)
    new, ending = _hashed(file, before)
    if is_local and needs_line_end and ending != b"\n":
        # A fresh file that stops inside a line may be half a row short: see whether its writer goes on.
        age = time.time() - file.stamp.ctime_ns / 1e9
        time.sleep(min(SETTLE_SECONDS, max(0, SETTLE_SECONDS - age)))
    return None if file.has_changed() else new


def _hashed(file: ListedFile, before: TakenFile | None) -> tuple[NewFile, bytes]:
    """With the file's last byte."""
    digest, seen, bytes_taken, block = hashlib.sha256(), 0, 0, b""
    for block in file.blocks():
        if before and seen < before.stamp.size <= seen + len(block):
            (start := digest.copy()).update(block[: before.stamp.size - seen])
            bytes_taken = before.stamp.size if start.hexdigest() == before.sha256 else 0
        digest.update(block)
        seen += len(block)
    return NewFile(file, digest.hexdigest(), bytes_taken), block[-1:]
