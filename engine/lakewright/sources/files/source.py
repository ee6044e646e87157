"""The files source takes each file's content once. A file that is mended is read again, at its place in the order."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from lakewright.config.project import INITIAL_LOAD
from lakewright.config.source import SourceConfig
from lakewright.errors import DataError
from lakewright.execution.sql import Workspace
from lakewright.sources.files.checkpoint import TakenFile, TakenFiles, commit_of, with_changed_files
from lakewright.sources.files.content import Content
from lakewright.sources.files.listing import ListedFile, check_folders, check_patterns, list_files
from lakewright.sources.files.names import is_numbered
from lakewright.sources.files.recognition import Change, Pending, Recognizer
from lakewright.sources.files.split import FileSplit
from lakewright.sources.source import ChangeBatch, Checkpoint, Source, SourceContext, Subscription
from lakewright.text import get_logger

LOAD_BATCH_BYTES = 16 * 2**30
INGEST_BATCH_BYTES = 256 * 2**20
SETTLE_SECONDS = 1.0
# Old content under new stamps is recorded by the next commit. This much gets its own, or each run would read it.
_UNRECORDED_FILES, _UNRECORDED_BYTES = 50, 64 * 2**20
AGAIN = "again:"
_MOST_WARNINGS_KEPT = 10_000

_log = get_logger(__name__)


class FilesSource(Source):
    def __init__(self, config: SourceConfig, context: SourceContext) -> None:
        super().__init__(config, context)
        self._taken, self._workspace = TakenFiles(config, context.clock), Workspace(config.folder)
        self._subscription: Subscription = Subscription("")  # the one whose checkpoint is loaded
        self._listing: list[ListedFile] | None = None
        self._round: Recognizer | None = None
        self._seen: dict[str, TakenFile] = {}  # what the next commit records beside the files that it takes
        self._postponed: set[str] = set()
        self._warned: set[str] = set()
        self._has_borrowed = self._has_checked_folders = False

    def next_batch(self, subscription: Subscription) -> ChangeBatch | None:
        self._begin(subscription)
        pending, run = filter(None, map(self._examine, self._candidates())), list[Pending]()
        for first in pending:
            if first.change != Change.WAITING:
                return self._batch_at_its_place(first) or self._batch(
                    [*run, *self._fill_batch(chain([first], pending))]
                )
            run.append(first)
        unrecorded = [file.stamp.size for name, file in self._seen.items() if file != self._taken.files.get(name)]
        is_much = len(unrecorded) >= _UNRECORDED_FILES or sum(unrecorded) >= _UNRECORDED_BYTES
        return self._batch([]) if is_much else None

    def sample(self, subscription: Subscription) -> Iterator[ChangeBatch]:
        self._load(subscription)
        pending = (self._examine(file) for file in self._files(subscription))
        ready = (each for each in pending if each and each.change != Change.WAITING)
        yield ChangeBatch(self.name, self._splits(self._fill_batch(ready, is_sample=True)))

    def chunks(self, subscription: Subscription) -> list[str]:
        return [file.name for file in self._files(subscription)]

    def with_digests(self, checkpoint: Checkpoint, digests: Mapping[str, str]) -> Checkpoint:
        if not digests:
            return checkpoint
        return with_changed_files(checkpoint, lambda files: self._after_reading(files, digests))

    def lag(self, subscription: Subscription) -> int:
        taken = self._begin(subscription)
        restamped = self._recognizer.restamped()
        listed = {file.name: file.stamp[:2] for file in self._files(subscription)} if restamped else {}
        vacated = {file.stamp[:2] for name, file in taken.items() if listed and listed.get(name) != file.stamp[:2]}

        def looks_taken(file: ListedFile) -> bool:
            """Judge without reading the file. No later commit of a load would record that an export was copied."""
            if (before := taken.get(file.name)) and before.stamp.size == file.stamp.size:
                is_same = before.stamp.mtime_ns == file.stamp.mtime_ns or file.has_bytes_of(before.stamp)
                return bool(before.content.sha256) and not before.is_open and (is_same or self.name == INITIAL_LOAD)
            return file.stamp[:2] in vacated

        return sum(not looks_taken(file) for file in restamped)

    def describe(self, subscription: Subscription) -> dict[str, object]:
        taken = {name: file.place for name, file in self._load(subscription).items() if file.content.sha256}
        last = next((file.name for file in reversed(self._files(subscription)) if file.name in taken), None)
        return {"files_taken": len(set(taken.values())), "last_file": last}

    def seek(self, subscription: Subscription, to: str) -> Checkpoint:
        files, segment = self._taken_at(subscription, to)
        return self._taken.next_checkpoint(files, segment, alone=True)

    def refresh(self) -> None:
        self._listing, self._round, self._postponed = None, None, set()

    def postpone(self, subscription: Subscription, split: str) -> None:
        self._postponed.add(split)

    def close(self) -> None:
        self.refresh()
        self._workspace.close()
        self._taken, self._workspace = TakenFiles(self.config, self.context.clock), Workspace(self.config.folder)
        self._seen, self._has_borrowed = {}, False

    def _files(self, subscription: Subscription) -> list[ListedFile]:
        """Return this round's listing."""
        if self._listing is None:
            self._listing = self._in_order(list_files(self.config, subscription.location))
        return self._listing

    def _in_order(self, files: list[ListedFile]) -> list[ListedFile]:
        return files

    def _is_load(self, name: str) -> bool:
        """Tell whether the file holds the load that a change stream begins with."""
        return False

    def _arrival_decides(self, name: str) -> bool:
        """Tell whether the order in which files are read can decide between two rows."""
        return True

    def _splits(self, pending: Sequence[Pending]) -> list[FileSplit]:
        return [FileSplit(p.file, self.config, self._subscription.roles, p.bytes_taken, p.size) for p in pending]

    def _state_after(self, splits: Sequence[FileSplit]) -> dict[str, object]:
        return {}

    def _after_reading(self, files: dict[str, TakenFile], digests: Mapping[str, str]) -> dict[str, TakenFile]:
        """Return a segment's entries with what reading their files told."""
        contents = {name: Content(*json.loads(found)["content"]) for name, found in digests.items()}
        return files | {name: files[name]._replace(content=content) for name, content in contents.items()}

    @property
    def _recognizer(self) -> Recognizer:
        if self._round is None:
            files = self._files(self._subscription)
            self._round = Recognizer(
                self.config, self.context.clock, self._workspace, files, SETTLE_SECONDS, self._warn
            )
        self._round.follow(self._subscription, self._taken.files, self._seen)
        return self._round

    def _warn(self, message: str) -> None:
        """A stream polls often, so each warning is given once."""
        if message not in self._warned:
            self._warned = {message} if len(self._warned) >= _MOST_WARNINGS_KEPT else self._warned
            self._warned.add(message)
            _log.warning("Table %r: %s", self._subscription.reader, message)

    def _load(self, subscription: Subscription) -> Mapping[str, TakenFile]:
        if subscription.checkpoint != self._subscription.checkpoint:
            self._seen, self._has_borrowed = {}, False
        self._taken.load(subscription.checkpoint, subscription.read_side_file)
        self._subscription = subscription
        if subscription.neighbours and self._taken.has_other_patterns and not self._has_borrowed:
            self._seen, self._has_borrowed = self._borrowed() | self._seen, True
        return self._taken.files

    def _begin(self, subscription: Subscription) -> Mapping[str, TakenFile]:
        """Load the checkpoint, and stop if the files' folder is not there. A load's may go once it has been read."""
        taken = self._load(subscription)
        if self.name != INITIAL_LOAD:
            # An earlier release did not record its patterns.
            are_new = self._taken.has_other_patterns and ("files" in self._taken.state or not taken)
            may_miss = are_new and not self._has_checked_folders
            if may_miss and (len(self.config.files) > 1 or not self._files(subscription)):
                others = [config for _, config in subscription.neighbours if config]
                check_patterns(self.config, subscription.location, others)
            check_folders(self.config)
            self._has_checked_folders = True
        return taken

    def _borrowed(self) -> dict[str, TakenFile]:
        """Return the files that the table took through another source, which is gone or no longer reads them."""
        subscription, borrowed = self._subscription, dict[str, TakenFile]()
        listed = set(self.chunks(subscription))
        for checkpoint, config in subscription.neighbours:
            (theirs := TakenFiles(self.config, self.context.clock)).load(checkpoint, subscription.read_side_file)
            names = theirs.files.keys() - self._taken.files.keys()
            if config and (names := names & listed):
                names -= {file.name for file in list_files(config, subscription.location)}
            borrowed |= {name: file for name, file in theirs.files.items() if name in names}
        return borrowed

    def _taken_at(self, subscription: Subscription, to: str) -> tuple[dict[str, TakenFile], str]:
        """Return the files that count as taken once the source has been moved to `to`, and the move's segment."""
        taken = {**self._load(subscription), **self._seen}
        files, names, segment = self._files(subscription), self.chunks(subscription), self._taken.new_segment()
        count = self.chunks_before(names, to.removeprefix(AGAIN))
        if to.startswith(AGAIN) and count < len(files):
            return taken | {files[count].name: TakenFile(files[count].stamp)}, segment
        if to == "earliest":
            return {}, segment
        first = self._taken.next_place()
        for place, file in enumerate(files[:count], first):
            before = taken.get(file.name)
            is_known = before and before.content.sha256
            entry = before if before and is_known else TakenFile(file.stamp, Content(), place, first + count, segment)
            if not is_known or entry.is_open or entry.stamp != file.stamp:
                entry = entry._replace(stamp=file.stamp, content=self._recognizer.content_of(file), is_open=False)
            taken[file.name] = entry
        # Without an entry, a file could pass for a copy of one that is still listed as taken.
        return taken | {file.name: TakenFile(file.stamp) for file in files[count:] if file.name in taken}, segment

    def _candidates(self) -> list[ListedFile]:
        """List the wanted files that may hold new rows."""
        only = self._subscription.chunks
        return [file for file in self._recognizer.candidates() if only is None or file.name in only]

    def _examine(self, file: ListedFile) -> Pending | None:
        recognizer = self._recognizer
        is_postponed = file.name in self._postponed
        found = (
            Pending(file, Change.WAITING, recognizer.last_seen(file.name)) if is_postponed else recognizer.examine(file)
        )
        if found and (found.change == Change.WAITING or found.size):
            self._warn(f"{file.name} is being written, and what is unfinished is left for the next run.")
        if (
            found
            and found.change == Change.REPLACED
            and not self._subscription.roles.ordering
            and self._has_later(found)
        ):
            self._warn(f"{file.name} has new rows under its old name, and they win ties over those of other files.")
        return found

    def _has_later(self, pending: Pending) -> bool:
        before = pending.before
        return before is not None and any(file.place > before.place for file in self._taken.files.values())

    def _fill_batch(self, pending: Iterable[Pending], is_sample: bool = False) -> list[Pending]:
        """Take files until the batch is full. A load is written unlike changes, so a batch holds one or the other."""
        room = self.config.max_batch_size or (LOAD_BATCH_BYTES if self.name == INITIAL_LOAD else INGEST_BATCH_BYTES)
        batch, kinds, count = list[Pending](), set[bool](), 0
        for each in pending:
            if each.change != Change.WAITING:
                kinds.add(self._is_load(each.file.name))
                is_apart = not is_sample and (len(kinds) > 1 or self._keeps_its_place(each))
                if count and (is_apart or each.file.stamp.size > room):
                    break
                room, count = room - each.file.stamp.size, count + 1
            batch.append(each)
            if count == self.config.max_batch_files and not is_sample:
                break
        return batch

    def _keeps_its_place(self, pending: Pending) -> bool:
        """Tell whether the file's rows must lose ties to those that came after it was first seen."""
        before, name = pending.before, pending.file.name
        if not (before and self._arrival_decides(name)) or self._subscription.counts_repeats:
            return False
        is_finished = before.is_open and not pending.size and pending.change in (Change.NEW, Change.GROWN)
        if pending.change != Change.MENDED and not is_finished:
            return False
        # A lone name with no number, such as `latest.csv`, is one that its producer fills anew each time.
        return self._has_later(pending) or (
            is_numbered(name) and not (is_finished or self._subscription.roles.ordering)
        )

    def _batch_at_its_place(self, first: Pending) -> ChangeBatch | None:
        """Return a batch that counts as having arrived with the commit that took the file, if the file needs one.

        The table tells only by commits which rows came later. So the files that followed in that commit are read again
        after it, and so are those that were read again in this way before.
        """
        if not (self._keeps_its_place(first) and (before := first.before)):
            return None
        name, is_load = first.file.name, self.name == INITIAL_LOAD
        known = {each: file for each, file in (self._taken.files | self._seen).items() if file.content.sha256}
        later = {each: file for each, file in known.items() if file.place > before.place}
        needed = {f.place: n for n, f in later.items() if is_load or f.was_reread or f.place <= before.last_place}
        followers = self._followers(needed, later)
        for each in () if is_load else followers.values():
            # A file of a later commit that has changed as well must first go to its own place.
            is_apart = each.before and each.before.last_place > before.last_place
            if is_apart and (own := self._examine(each.file)) and own.change == Change.MENDED:
                return self._batch_at_its_place(own) or self._batch([own])
        commit = "" if is_load else commit_of(before, self._subscription.history())
        if first.change == Change.MENDED and not is_load:
            anew = f"To have all its rows win instead, run {self._recognizer.how_to_take_anew(name)}."
            missing = [needed[place] for place in sorted(needed.keys() - followers.keys())]
            if (missing or (later and commit is None)) and not self._subscription.roles.ordering:
                cause = f"{missing[0]}, which followed it, is gone" if missing else "the table was migrated since"
                raise DataError(
                    f"{name}: has changed since it was taken, and cannot keep its place in the order, as {cause}. "
                    f"Restore or remove it, and put only the corrections in a file with a new name. {anew}"
                )
            self._warn(
                f"{name} has changed. It is read again, and loses ties to the rows that came after it. "
                f"Rows that were removed from it stay in the table. {anew}"
            )
        if commit is None:
            return None
        in_order = (followers[place] for place in sorted(followers))  # a replaced one comes later, as a new file
        batch = self._batch([first, *(each for each in in_order if each.change == Change.MENDED)], keeps_places=True)
        return batch if is_load else replace(batch, arrived_after=commit)

    def _followers(self, needed: Mapping[int, str], later: Mapping[str, TakenFile]) -> dict[int, Pending]:
        """Find a listed file for each place, under whichever name it has now."""
        followers, only = dict[int, Pending](), self._subscription.chunks
        for file in self._files(self._subscription):
            entry = later.get(file.name)
            if not entry or entry.place not in needed or entry.place in followers or (only and file.name not in only):
                continue
            found = self._examine(file) or Pending(file, Change.MENDED, self._recognizer.last_seen(file.name))
            if found.change == Change.WAITING and entry.stamp == file.stamp and entry.is_open:
                found = Pending(file, Change.GROWN, entry, size=entry.content.length)
            if found.change in (Change.MENDED, Change.GROWN):
                followers[entry.place] = found._replace(change=Change.MENDED, bytes_taken=0)
            elif found.change == Change.REPLACED:
                followers[entry.place] = found
        return followers

    def _batch(self, pending: Sequence[Pending], keeps_places: bool = False) -> ChangeBatch:
        ready = [each for each in pending if each.change != Change.WAITING]
        splits, segment = self._splits(ready), self._taken.new_segment()
        added = self._seen | self._entries(pending, segment, keeps_places)
        added |= {each.file.name: added[each.file.name]._replace(position=each.position) for each in splits}
        checkpoint = self._taken.next_checkpoint(added, segment, alone=False, **self._state_after(splits))
        names = tuple(each.file.name for each in ready)
        batch = ChangeBatch(self.name, splits, checkpoint, names, is_load=any(map(self._is_load, names)))
        return self._with_rewritten(batch, ready)

    def _with_rewritten(self, batch: ChangeBatch, pending: Iterable[Pending]) -> ChangeBatch:
        rewritten = [each for each in pending if each.change in (Change.MENDED, Change.REPLACED)]
        places = {each.before.place for each in rewritten if each.before and each.has_earlier_rows}
        known = self._taken.files | self._seen if places else {}
        superseded = tuple(name for name, file in known.items() if file.place in places)
        return replace(batch, rewritten=tuple(each.file.name for each in rewritten), superseded=superseded)

    def _entries(self, pending: Sequence[Pending], segment: str, keeps_places: bool = False) -> dict[str, TakenFile]:
        """Return the checkpoint's entries for the files, which lack their content until they have been read."""
        first, entries = self._taken.next_place(), {}
        for place, (file, change, before, _, size, _) in enumerate(pending, first):
            is_open = change == Change.WAITING or bool(size)
            if before and keeps_places:
                entries[file.name] = before._replace(stamp=file.stamp, is_open=is_open, was_reread=True)
            elif before and change == Change.WAITING:
                continue
            else:
                entry = TakenFile(file.stamp, Content(), place, first + len(pending), segment, is_open)
                if before and change in (Change.GROWN, Change.MENDED):
                    entry = entry._replace(place=before.place, was_reread=before.was_reread)
                entries[file.name] = entry
        return entries
