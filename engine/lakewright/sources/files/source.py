"""The files source: each file is taken once, and again only if its content changes."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from lakewright.config.project import INITIAL_LOAD
from lakewright.config.source import SourceConfig
from lakewright.sources.codecs.registry import can_hide_a_cut, first_position, is_load_file
from lakewright.sources.files.checkpoint import TakenFile, TakenFiles, with_digests
from lakewright.sources.files.listing import ListedFile, LocalFile, list_files
from lakewright.sources.files.splits import FileSplit
from lakewright.sources.source import ChangeBatch, Checkpoint, Source, SourceContext, Subscription, chunks_before
from lakewright.text import get_logger

LOAD_BATCH_BYTES = 16 * 2**30
INGEST_BATCH_BYTES = 256 * 2**20
SETTLE_SECONDS = 1.0

_log = get_logger(__name__)


class FilesSource(Source):
    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        self._taken = TakenFiles(config.name, context.clock)
        self._listing: list[ListedFile] | None = None
        # Files with a new stamp or name and old content. The next commit records them, so they are hashed once.
        self._touched: dict[str, TakenFile] = {}
        self._postponed: set[str] = set()

    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        taken = self._load(subscription)
        examined = (self._examine(file, taken, subscription) for file in self._candidates(taken, subscription))
        if not (splits := self._fill_batch(islice(filter(None, examined), self.config.max_batch_files))):
            return None
        added = self._touched | {split.file.name: TakenFile(split.file.stamp, split.sha256) for split in splits}
        position = max(self._taken.position, *(split.first_position for split in splits))
        return ChangeBatch(
            self.name,
            splits,
            self._taken.next_checkpoint(added, position=position),
            chunks=tuple(split.file.name for split in splits),
            rewritten=tuple(split.file.name for split in splits if split.is_rewritten),
            is_load=self._is_load(splits[0].file),
        )

    def sample(self, subscription: Subscription) -> Iterator[ChangeBatch]:
        splits = (FileSplit(file, self.config, subscription.roles) for file in self._files(subscription))
        yield ChangeBatch(self.name, self._fill_batch(splits, may_mix=True))

    def chunks(self, subscription: Subscription) -> list[str]:
        return [file.name for file in self._files(subscription)]

    def with_digests(self, checkpoint: Checkpoint, digests: Mapping[str, str]) -> Checkpoint:
        return with_digests(checkpoint, digests) if digests else checkpoint

    def lag(self, subscription: Subscription) -> int:
        taken = self._load(subscription)
        restamped = self._restamped(taken, subscription)
        vacated = self._vacated(taken, subscription) if restamped else {}

        def looks_taken(file: ListedFile) -> bool:
            """Judge without reading the file. No later commit of a load would record that an export was copied."""
            before = taken.get(file.name)
            if before and before.stamp.size == file.stamp.size:
                return self.name == INITIAL_LOAD or before.stamp.mtime_ns == file.stamp.mtime_ns
            return file.stamp[:2] in vacated

        return sum(not looks_taken(file) for file in restamped)

    def describe(self, subscription: Subscription) -> dict[str, object]:
        taken = self._load(subscription)
        last = next((file.name for file in reversed(self._files(subscription)) if file.name in taken), None)
        return {"files_taken": len(taken), "last_file": last}

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        return self._taken.next_checkpoint(self._taken_at(subscription, to), alone=True, position=self._taken.position)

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
            self._listing = sorted(files, key=lambda file: not self._is_load(file))
        return self._listing

    def _is_load(self, file: ListedFile) -> bool:
        return is_load_file(file.name, self.config)

    def _load(self, subscription: Subscription) -> Mapping[str, TakenFile]:
        if subscription.checkpoint != self._taken.checkpoint:
            self._touched = {}
        return self._taken.load(subscription)

    def _taken_at(self, subscription: Subscription, to: str) -> dict[str, TakenFile]:
        """Return the files that count as taken once the source has been moved to `to`."""
        taken, files, names = self._load(subscription), self._files(subscription), self.chunks(subscription)
        listed = set(names)
        kept = {name: file for name, file in taken.items() if name not in listed and to != "earliest"}
        for file in files[: chunks_before(names, to)]:
            before = taken.get(file.name)
            is_same = before is not None and before.stamp == file.stamp
            kept[file.name] = before if before and is_same else TakenFile(file.stamp, _hash(file).sha256)
        return kept

    def _fill_batch(self, splits: Iterable[FileSplit], may_mix: bool = False) -> list[FileSplit]:
        """Take files until the batch is full. A load is written unlike changes, so a batch holds one or the other."""
        room = self.config.max_batch_size or (LOAD_BATCH_BYTES if self.name == INITIAL_LOAD else INGEST_BATCH_BYTES)
        batch: list[FileSplit] = []
        highest = self._taken.position
        for split in splits:
            is_alike = may_mix or not batch or self._is_load(split.file) == self._is_load(batch[0].file)
            if not is_alike or (batch and split.nbytes > room):
                break
            split.first_position = first_position(split.file.name, self.config, highest)
            highest = max(highest, split.first_position)
            batch.append(split)
            room -= split.nbytes
        return batch

    def _restamped(self, taken: Mapping[str, TakenFile], subscription: Subscription) -> list[ListedFile]:
        """List the files that are new, or whose stamp is not as it was when they were last seen."""
        seen = ((file, self._touched.get(file.name) or taken.get(file.name)) for file in self._files(subscription))
        return [file for file, before in seen if not before or before.stamp != file.stamp]

    def _candidates(self, taken: Mapping[str, TakenFile], subscription: Subscription) -> list[ListedFile]:
        """List the wanted files that may hold new rows."""
        files = [file for file in self._restamped(taken, subscription) if file.name not in self._postponed]
        # Renames are sought first: a new file under the old name would erase what a renamed one is known by.
        vacated = self._vacated(taken, subscription) if files else {}
        for file in files:
            hashes = vacated.get(file.stamp[:2]) if isinstance(file, LocalFile) else None
            if hashes and (sha256 := _hash(file).sha256) in hashes:
                self._touched[file.name] = TakenFile(file.stamp, sha256)
        return [file for file in files if subscription.chunks is None or file.name in subscription.chunks]

    def _vacated(self, taken: Mapping[str, TakenFile], subscription: Subscription) -> dict[tuple[int, ...], set[str]]:
        """Return the hashes of the files that have left their names, by the size and time that a rename keeps."""
        listed = {file.name: file.stamp[:2] for file in self._files(subscription)}
        vacated: dict[tuple[int, ...], set[str]] = {}
        for name, file in taken.items():
            if listed.get(name) != file.stamp[:2]:
                vacated.setdefault(file.stamp[:2], set()).add(file.sha256)
        return vacated

    def _examine(
        self, file: ListedFile, taken: Mapping[str, TakenFile], subscription: Subscription
    ) -> FileSplit | None:
        """Return the file as a split, unless its content was taken before or it is still being written."""
        before, is_local = self._touched.get(file.name) or taken.get(file.name), isinstance(file, LocalFile)
        if before and before.stamp == file.stamp:
            return None
        if not (is_local or before):
            return FileSplit(file, self.config, subscription.roles)
        content = _hash(file, before)
        if is_local and not content.ends_a_line and can_hide_a_cut(file.name, self.config):
            self._wait_for_writer(file)
        if file.has_changed():
            self.postpone(subscription, file.name)
            return None
        if before and before.sha256 == content.sha256:
            self._touched[file.name] = TakenFile(file.stamp, content.sha256)
            return None
        is_rewritten = before is not None and not content.bytes_taken
        return FileSplit(file, self.config, subscription.roles, content.sha256, content.bytes_taken, is_rewritten)

    def _wait_for_writer(self, file: ListedFile) -> None:
        """A fresh file that stops inside a line may be half a row short, so see whether its writer goes on."""
        age = self.context.clock.now().timestamp() - file.stamp.ctime_ns / 1e9
        self.context.clock.sleep(min(SETTLE_SECONDS, max(0, SETTLE_SECONDS - age)))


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
