"""The files source takes each file once, and again only if its content changes."""

import hashlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import NamedTuple

from lakewright.config.project import INITIAL_LOAD
from lakewright.config.source import SourceConfig
from lakewright.errors import DataError, StorageError
from lakewright.execution.sql import Workspace
from lakewright.sources.codecs.registry import can_hide_a_cut, first_position, is_load_file, open_file
from lakewright.sources.files.checkpoint import TakenFile, TakenFiles, decode_segment, encode_segment
from lakewright.sources.files.listing import ListedFile, LocalFile, list_files
from lakewright.sources.rows import ColumnRoles, Known, Part, Rows, SourceChangedError
from lakewright.sources.source import ChangeBatch, Checkpoint, Source, SourceContext, Split, SplitContents, Subscription
from lakewright.text import get_logger

LOAD_BATCH_BYTES = 16 * 2**30
INGEST_BATCH_BYTES = 256 * 2**20
SETTLE_SECONDS = 1.0

_log = get_logger(__name__)


@dataclass
class FileSplit(Split):
    """This process or a cluster's worker reads this file of a batch."""

    file: ListedFile
    config: SourceConfig
    roles: ColumnRoles
    sha256: str = ""  # empty for a new object on S3, which is not fetched just to hash it
    bytes_taken: int = 0  # above zero if the file has only grown since it was taken
    is_rewritten: bool = False
    first_position: int = 0  # the position of its first row, if it holds changes
    fetched_sha256: str = field(default="", init=False)

    def __post_init__(self) -> None:
        self.nbytes = self.file.stamp.size

    def read(self, known: Known) -> SplitContents:
        return SplitContents([Part(self.file.name, self._open)])

    def is_in_reach(self) -> bool:
        return not (isinstance(self.file, LocalFile) and self.file.has_changed())

    def finish(self) -> Mapping[str, str]:
        if self.file.has_changed():  # the rows must be those of the bytes that the checkpoint describes
            raise SourceChangedError(self.file.name)
        return {self.file.name: self.fetched_sha256} if self.fetched_sha256 else {}

    @contextmanager
    def on_disk(self, workspace: Workspace) -> Iterator[Path]:
        """Yield the file's path, or that of a local copy. A failure to read it inside the block becomes our error."""
        try:
            if isinstance(self.file, LocalFile):
                yield self.file.path
                return
            with tempfile.TemporaryDirectory(dir=workspace.scratch) as folder:
                yield self._fetch(Path(folder, PurePath(self.file.name).name[-60:]))  # the name tells the format
        except FileNotFoundError as error:
            raise DataError("was removed while it was read.") from error
        except OSError as error:
            raise StorageError(f"{self.file.name} cannot be read: {error.strerror or error}.") from error

    def _fetch(self, path: Path) -> Path:
        digest = hashlib.sha256()
        with path.open("wb") as copy:
            for block in self.file.blocks():
                digest.update(block)
                copy.write(block)
        if self.file.has_changed():
            raise FileNotFoundError
        self.fetched_sha256 = digest.hexdigest()
        return path

    @contextmanager
    def _open(self, known: Known, workspace: Workspace) -> Iterator[Rows]:
        opened = partial(open_file, after_bytes=self.bytes_taken, first_position=self.first_position)
        with self.on_disk(workspace) as path, opened(path, self.config, self.roles, known, workspace) as rows:
            yield rows


class FilesSource(Source):
    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        self._taken = TakenFiles(config.name, context.clock)
        self._subscription = Subscription("")  # the one whose checkpoint is loaded
        self._listing: list[ListedFile] | None = None
        # Files with a new stamp or name and old content. The next commit records them, so they are hashed once.
        self._touched: dict[str, TakenFile] = {}
        self._postponed: set[str] = set()

    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        self._load(subscription)
        examined = filter(None, map(self._examine, self._candidates()))
        if not (splits := self._fill_batch(islice(examined, self.config.max_batch_files))):
            return None
        added = self._touched | {split.file.name: TakenFile(split.file.stamp, split.sha256) for split in splits}
        position = max(self._taken.state.get("position", 0), *(split.first_position for split in splits))
        checkpoint = self._taken.next_checkpoint(added, position=position)
        names = tuple(split.file.name for split in splits)
        rewritten = tuple(split.file.name for split in splits if split.is_rewritten)
        return ChangeBatch(self.name, splits, checkpoint, names, rewritten, is_load=is_load_file(names[0], self.config))

    def sample(self, subscription: Subscription) -> Iterator[ChangeBatch]:
        splits = (FileSplit(file, self.config, subscription.roles) for file in self._files(subscription))
        yield ChangeBatch(self.name, self._fill_batch(splits, may_mix=True))

    def chunks(self, subscription: Subscription) -> list[str]:
        return [file.name for file in self._files(subscription)]

    def with_digests(self, checkpoint: Checkpoint, digests: Mapping[str, str]) -> Checkpoint:
        if not digests:
            return checkpoint
        [(segment, content)] = checkpoint.side_files.items()
        files = decode_segment(content)
        files |= {name: TakenFile(files[name].stamp, digest) for name, digest in digests.items()}
        return Checkpoint(checkpoint.text, {segment: encode_segment(files)})

    def lag(self, subscription: Subscription) -> int:
        taken, restamped = self._load(subscription), self._restamped()
        vacated = self._vacated() if restamped else {}

        def looks_taken(file: ListedFile) -> bool:
            """Judge without reading the file. No later commit of a load would record that an export was copied."""
            if (before := taken.get(file.name)) and before.stamp.size == file.stamp.size:
                return self.name == INITIAL_LOAD or before.stamp.mtime_ns == file.stamp.mtime_ns
            return file.stamp[:2] in vacated

        return sum(not looks_taken(file) for file in restamped)

    def describe(self, subscription: Subscription) -> dict[str, object]:
        taken = self._load(subscription)
        last = next((file.name for file in reversed(self._files(subscription)) if file.name in taken), None)
        return {"files_taken": len(taken), "last_file": last}

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        files = self._taken_at(subscription, to)
        return self._taken.next_checkpoint(files, alone=True, position=self._taken.state.get("position"))

    def refresh(self) -> None:
        self._listing, self._postponed = None, set()

    def postpone(self, subscription: Subscription, split: str) -> None:
        _log.warning("Table %r: %s is being written, and is left for the next run.", subscription.reader, split)
        self._postponed.add(split)

    def close(self) -> None:
        self.refresh()
        self._taken, self._touched = TakenFiles(self.name, self.context.clock), {}

    def _files(self, subscription: Subscription) -> list[ListedFile]:
        """Return this round's listing, with a load's files before those of changes."""
        if self._listing is None:
            files = list_files(self.config, subscription.location)
            self._listing = sorted(files, key=lambda file: not is_load_file(file.name, self.config))
        return self._listing

    def _load(self, subscription: Subscription) -> Mapping[str, TakenFile]:
        if subscription.checkpoint != self._subscription.checkpoint:
            self._touched = {}
        self._taken.load(subscription)
        self._subscription = subscription
        return self._taken.files

    def _taken_at(self, subscription: Subscription, to: str) -> dict[str, TakenFile]:
        """Return the files that count as taken once the source has been moved to `to`."""
        taken, files, names = self._load(subscription), self._files(subscription), self.chunks(subscription)
        listed = set(names)
        kept = {name: file for name, file in taken.items() if name not in listed and to != "earliest"}
        for file in files[: self.chunks_before(names, to)]:
            before = taken.get(file.name)
            sha256 = before.sha256 if before and before.stamp == file.stamp else _hash(file).sha256
            kept[file.name] = TakenFile(file.stamp, sha256)
        return kept

    def _fill_batch(self, splits: Iterable[FileSplit], may_mix: bool = False) -> list[FileSplit]:
        """Take files until the batch is full. A load is written unlike changes, so a batch holds one or the other."""
        room = self.config.max_batch_size or (LOAD_BATCH_BYTES if self.name == INITIAL_LOAD else INGEST_BATCH_BYTES)
        batch, kinds, highest = list[FileSplit](), set[bool](), self._taken.state.get("position", 0)
        for split in splits:
            kinds.add(is_load_file(split.file.name, self.config))
            if (len(kinds) > 1 and not may_mix) or (batch and split.nbytes > room):
                break
            split.first_position = first_position(split.file.name, self.config, highest)
            highest = max(highest, split.first_position)
            batch.append(split)
            room -= split.nbytes
        return batch

    def _last_seen(self, file: ListedFile) -> TakenFile | None:
        return self._touched.get(file.name) or self._taken.files.get(file.name)

    def _restamped(self) -> list[ListedFile]:
        """List the files that are new, or whose stamp is not as it was when they were last seen."""
        seen = ((file, self._last_seen(file)) for file in self._files(self._subscription))
        return [file for file, before in seen if not before or before.stamp != file.stamp]

    def _candidates(self) -> list[ListedFile]:
        """List the wanted files that may hold new rows."""
        files = [file for file in self._restamped() if file.name not in self._postponed]
        # Renames are sought first: a new file under the old name would erase what a renamed one is known by.
        vacated = self._vacated() if files else {}
        for file in files:
            hashes = vacated.get(file.stamp[:2]) if isinstance(file, LocalFile) else None
            if hashes and (sha256 := _hash(file).sha256) in hashes:
                self._touched[file.name] = TakenFile(file.stamp, sha256)
        return [file for file in files if (only := self._subscription.chunks) is None or file.name in only]

    def _vacated(self) -> dict[tuple[int, ...], set[str]]:
        """Return the hashes of the files that have left their names, by the size and time that a rename keeps."""
        listed = {file.name: file.stamp[:2] for file in self._files(self._subscription)}
        vacated: dict[tuple[int, ...], set[str]] = {}
        for name, file in self._taken.files.items():
            if listed.get(name) != file.stamp[:2]:
                vacated.setdefault(file.stamp[:2], set()).add(file.sha256)
        return vacated

    def _examine(self, file: ListedFile) -> FileSplit | None:
        """Return the file as a split, unless its content was taken before or it is still being written."""
        before, is_local, roles = self._last_seen(file), isinstance(file, LocalFile), self._subscription.roles
        if before and before.stamp == file.stamp:
            return None
        if not (is_local or before):
            return FileSplit(file, self.config, roles)
        content = _hash(file, before)
        if is_local and not content.ends_a_line and can_hide_a_cut(file.name, self.config):
            # A fresh file that stops inside a line may be half a row short, so see whether its writer goes on.
            age = self.context.clock.now().timestamp() - file.stamp.ctime_ns / 1e9
            self.context.clock.sleep(min(SETTLE_SECONDS, max(0, SETTLE_SECONDS - age)))
        if file.has_changed():
            self.postpone(self._subscription, file.name)
            return None
        if before and before.sha256 == content.sha256:
            self._touched[file.name] = TakenFile(file.stamp, content.sha256)
            return None
        is_rewritten = before is not None and not content.bytes_taken
        return FileSplit(file, self.config, roles, content.sha256, content.bytes_taken, is_rewritten)


class _Content(NamedTuple):
    sha256: str
    bytes_taken: int  # the size that the file had before, if it has only grown
    ends_a_line: bool


def _hash(file: ListedFile, before: TakenFile | None = None) -> _Content:
    digest, seen, bytes_taken, block = hashlib.sha256(), 0, 0, b""
    for block in file.blocks():
        if before and seen < before.stamp.size <= seen + len(block):
            (start := digest.copy()).update(block[: before.stamp.size - seen])
            bytes_taken = before.stamp.size if start.hexdigest() == before.sha256 else 0
        digest.update(block)
        seen += len(block)
    return _Content(digest.hexdigest(), bytes_taken, block.endswith(b"\n"))
