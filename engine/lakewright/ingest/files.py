"""The files source: each file is taken once, and again only if its content changes."""

import hashlib
import logging
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import TypeVar

import pyarrow as pa

from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.errors import DataError, StorageError
from lakewright.ingest.decoder import FileDecoder, NewColumnError
from lakewright.ingest.evolution import with_surveyed
from lakewright.ingest.formats import can_hide_a_cut
from lakewright.ingest.listing import ListedFile, list_files
from lakewright.ingest.source import Batch, DoubtError, OutgrownError, SourceChangedError, Survey
from lakewright.ingest.taken import TakenFile, TakenFiles
from lakewright.merge.strategies import counts_repeats

LOAD_BATCH_BYTES = 16 * 2**30
INGEST_BATCH_BYTES = 256 * 2**20
SETTLE_SECONDS = 1.0

_log = logging.getLogger(__name__)
_File = TypeVar("_File", bound=ListedFile)


@dataclass(frozen=True, slots=True)
class _NewFile(ListedFile):
    sha256: str
    bytes_taken: int  # above zero if the file has only grown since it was taken


class FilesSource:
    def __init__(self, table: TableConfig, config: SourceConfig, only: Sequence[str] | None = None) -> None:
        self._table = table
        self.config = config
        self._only = None if only is None else set(only)
        self._taken = TakenFiles(config.name)
        self._touched: dict[str, TakenFile] = {}

    @property
    def name(self) -> str:
        return self.config.name

    @cached_property
    def files(self) -> list[ListedFile]:
        return list_files(self.config, self._table.location)

    @cached_property
    def _waiting(self) -> dict[str, ListedFile]:
        return {file.name: file for file in self.files if self._only is None or file.name in self._only}

    def next_batch(self, checkpoint: str | None, read_side_file: Callable[[str], bytes]) -> Batch | None:
        taken = self._taken.load(checkpoint, read_side_file)
        files = self._first_batch(islice(self._new_files(taken), self.config.max_batch_files))
        if not files:
            return None
        # The new stamps of files that were only touched ride along, so that they are not hashed again.
        added = self._touched | {file.name: TakenFile(file.stamp, file.sha256) for file in files}
        self._touched = {}
        return Batch(self._taken.move(added), tuple(file.name for file in files), partial(self._rows, files))

    def survey(self) -> Survey:
        with FileDecoder(self._table, self.config) as decoder:
            return decoder.survey(self._first_batch(self.files))

    def _first_batch(self, files: Iterable[_File]) -> list[_File]:
        room = self.config.max_batch_size or (LOAD_BATCH_BYTES if self.name == INITIAL_LOAD else INGEST_BATCH_BYTES)
        batch: list[_File] = []
        for file in files:
            if batch and file.stamp.size > room:
                break
            batch.append(file)
            room -= file.stamp.size
        return batch

    def _new_files(self, taken: Mapping[str, TakenFile]) -> Iterator[_NewFile]:
        for file in list(self._waiting.values()):
            before = taken.get(file.name)
            if before and before.stamp == file.stamp:
                del self._waiting[file.name]
            elif (new := _examine(file, before, can_hide_a_cut(file.path, self.config))) is None:
                self._leave(file)
            elif before and before.sha256 == new.sha256:
                self._touched[file.name] = TakenFile(file.stamp, new.sha256)
                del self._waiting[file.name]
            elif before and not new.bytes_taken and counts_repeats(self._table.contract):
                raise DataError(
                    f"{file.name}: has changed since it was taken, and this table's merge rule would count its rows "
                    "twice. Restore or remove it, and put only the corrections in a file with a new name."
                )
            else:
                yield new

    def _leave(self, file: ListedFile) -> None:
        _log.warning("Table %r: %s is being written, and is left for the next run.", self._table.name, file.name)
        del self._waiting[file.name]

    def _rows(self, files: list[_NewFile], schema: pa.Schema) -> Generator[pa.RecordBatch, None, None]:
        with FileDecoder(self._table, self.config) as decoder:
            for number, file in enumerate(files):
                try:
                    yield from _decoded(decoder, file, schema, islice(files, number, None))
                except DataError:
                    if not file.has_changed():
                        raise
                # The rows must be those of the bytes that the checkpoint describes.
                if file.has_changed():
                    self._leave(file)
                    raise SourceChangedError(f"{file.name} changed while it was read.")


def _decoded(
    decoder: FileDecoder, file: _NewFile, schema: pa.Schema, rest: Iterable[ListedFile]
) -> Iterator[pa.RecordBatch]:
    """Only a new column costs a survey. It covers the `rest` of the batch, so that the type suits every file."""
    try:
        yield from decoder.rows(file, schema, after_bytes=file.bytes_taken)
    except NewColumnError as error:
        survey = decoder.survey(rest, schema)
        try:
            needed = with_surveyed(schema, survey)
        except DoubtError:
            raise
        except DataError as unstorable:
            raise DataError(f"{file.name}: in it or a later file of its batch: {unstorable}") from unstorable
        if needed == schema:
            raise next(iter(survey.errors), error) from None
        raise OutgrownError(needed) from None


def _examine(file: ListedFile, before: TakenFile | None, needs_line_end: bool) -> _NewFile | None:
    """Hash the file. None means that it has changed since it was listed."""
    digest, bytes_taken, ending = hashlib.sha256(), 0, b""
    old_size = min(before.stamp.size, file.stamp.size) if before else 0
    try:
        with file.path.open("rb") as stream:
            for end in (old_size, file.stamp.size):
                while block := stream.read(min(2**20, end - stream.tell())):
                    digest.update(block)
                    ending = block[-1:]
                if before and end == before.stamp.size and digest.hexdigest() == before.sha256:
                    bytes_taken = end
    except FileNotFoundError:
        return None
    except OSError as error:
        raise StorageError(f"{file.path} cannot be read: {error.strerror}.") from error
    if needs_line_end and ending != b"\n":
        # A fresh file that stops inside a line may be half a row short: see whether its writer goes on.
        age = time.time() - file.stamp.ctime_ns / 1e9
        time.sleep(min(SETTLE_SECONDS, max(0, SETTLE_SECONDS - age)))
    return None if file.has_changed() else _NewFile(file.name, file.path, file.stamp, digest.hexdigest(), bytes_taken)
