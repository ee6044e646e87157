"""A table's instants as they stood at one moment."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

from lakewright.execution.lazy import lazy
from lakewright.execution.threads import Executor
from lakewright.format import layout, records
from lakewright.format.commits import Carried, CommitMetadata
from lakewright.format.instants import STATES, WRITE_ACTIONS, Instant, format_time, parse_time
from lakewright.snapshot.archive import Archive, ArchiveLog, History
from lakewright.storage import Entry, Storage
from lakewright.storage.committed import blaming

_WRITING = WRITE_ACTIONS | {"compaction", "logcompaction", "clustering"}


class FileGroup(NamedTuple):
    partition: str
    file_id: str


def path_of(instant: Instant) -> str:
    """Where we write an instant."""
    return layout.join(layout.TIMELINE, instant.file_name)


@dataclass(slots=True)
class _Content:
    """What has been read of a timeline file."""

    commit: CommitMetadata | None = None
    rolls_back: str | None = None


# Timeline files never change, so each is read once for as long as its table is open.
_KNOWN: WeakKeyDictionary[Storage, dict[Entry, _Content]] = WeakKeyDictionary()


def _listed(storage: Storage, folder: str) -> dict[Instant, Entry]:
    return {instant: e for e in storage.list(folder) if not e.is_folder and (instant := _parse(e.name))}


_parse = lru_cache(maxsize=2**14)(Instant.parse)


@dataclass(frozen=True)
class Timeline:
    """Each instant in its furthest state, in order of request. Contents are read when asked for."""

    instants: tuple[Instant, ...]
    savepoints: frozenset[str]
    # The first write that is still active. As in Hudi, any earlier time counts as committed: it was archived.
    start: str
    version: int
    storage: Storage = field(compare=False)
    archive: Archive = field(compare=False)
    _paths: dict[tuple[str, str], str] = field(compare=False)
    _contents: dict[tuple[str, str], _Content] = field(compare=False)
    _metadata: dict[str, CommitMetadata] = field(compare=False, default_factory=dict)

    @classmethod
    def load(cls, storage: Storage, version: int, at_rest: bool = False) -> Self:
        """`at_rest` saves a listing, for a caller that holds the lock or can bear a gap among the newest commits."""
        folder = layout.TIMELINE if version >= 8 else layout.META
        files = _listed(storage, folder)
        if version >= 8 and not at_rest:
            # A listing takes time, and may show a commit without an earlier one. A second shows all up to that.
            last = max((instant.completed or "" for instant in files), default="")
            files |= {i: e for i, e in _listed(storage, folder).items() if (i.completed or i.requested) <= last}
        # A savepoint has the time of the commit that it saves.
        savepoints = frozenset(instant.requested for instant in files if instant.action == "savepoint")
        in_order = sorted(
            (i for i in files if i.action != "savepoint"), key=lambda i: (i.requested, STATES.index(i.state))
        )
        instants = tuple({instant.requested: instant for instant in in_order}.values())
        writes = [instant.requested for instant in instants if instant.action in _WRITING]
        # Archival goes on past a savepoint, which stays behind.
        start = next((time for time in writes if time not in savepoints), min(writes, default=""))
        paths = {(i.requested, str(i.state)): layout.join(folder, files[i].name) for i in in_order}
        archive = History(storage) if version >= 8 else ArchiveLog(storage)
        known = _KNOWN.get(storage, {})
        _KNOWN[storage] = known = {entry: known.get(entry) or _Content() for entry in files.values()}
        contents = {(i.requested, str(i.state)): known[files[i]] for i in in_order}
        return cls(instants, savepoints, start, version, storage, archive, paths, contents)

    def reaching(self, time: str) -> Self:
        """With the archived instants that completed after `time`, and the last commit before them."""
        if self.version < 8 and time >= self.start:
            return self  # instants leave in order, and these record no other time
        archived = sorted(self.archive.instants.values(), key=lambda instant: instant.completion)
        later = [instant for instant in archived if instant.completion[0] > time]
        before = [i for i in archived[: len(archived) - len(later)] if i.action in WRITE_ACTIONS][-1:]
        added = (i for i in before + later if i.requested < self.start and i.requested not in self._by_requested)
        return replace(self, instants=tuple(sorted([*added, *self.instants], key=lambda instant: instant.requested)))

    def get(self, requested: str) -> Instant | None:
        return self._by_requested.get(requested)

    @lazy
    def commits(self) -> dict[str, Instant]:
        """The completed instants that wrote data files, by requested time and in that order."""
        return {i.requested: i for i in self.instants if i.state == "completed" and i.action in WRITE_ACTIONS}

    @lazy
    def by_completion(self) -> list[Instant]:
        return sorted(self.commits.values(), key=lambda commit: commit.completion)

    def is_committed(self, time: str) -> bool:
        if time >= self.start or self.get(time):
            return time in self.commits
        # A failed first write may have left files, which would pass for an archived commit's.
        return time in self.archive.instants if self.rollbacks_of(time) or self._began_here else True

    def rollbacks_of(self, time: str) -> list[Instant]:
        """Planned ones too."""
        return [each for each in self._rollbacks if each.requested > time and self._target(each) == time]

    def completion_of(self, time: str) -> str:
        """When a committed write completed. If nothing records it, its requested time stands in."""
        known = self.commits.get(time) or (self.archive.instants.get(time) if self.version >= 8 else None)
        return known.completed or time if known else time

    def pending(self, *actions: str) -> list[Instant]:
        return [i for i in self.instants if i.state != "completed" and (not actions or i.action in actions)]

    @lazy
    def unfinished_writes(self) -> list[Instant]:
        """Clustering aside, which version 6 files as a replace: it changes no row."""
        pending = self.pending(*WRITE_ACTIONS)
        return [i for i in pending if i.action != "replacecommit" or not self.plan(i).get("clusteringPlan")]

    @property
    def first_unfinished_write(self) -> Instant | None:
        return next(iter(self.unfinished_writes), None)

    def next_time(self, now: datetime, after: str) -> str:
        """A time after every one that is taken, even if the clock has stepped back."""
        latest = max([after, *(max(i.requested, i.completed or "") for i in self.instants)])
        time = format_time(now)
        return time if time > latest else format_time(parse_time(latest) + timedelta(milliseconds=1))

    def plan(self, instant: Instant) -> records.Record:
        """Of an instant on this timeline, or of one that we have requested since."""
        path = self._paths.get((instant.requested, "requested")) if self.get(instant.requested) else path_of(instant)
        if path is None:
            return {}
        with blaming(self.storage, path):
            return records.decode(self.storage.get(path))

    def compacted_groups(self, compaction: Instant) -> set[FileGroup]:
        operations = self.plan(compaction).get("operations") or ()
        return {FileGroup(operation["partitionPath"], operation["fileId"]) for operation in operations}

    def clustered_groups(self, pending: Instant) -> set[FileGroup]:
        groups = (self.plan(pending).get("clusteringPlan") or {}).get("inputGroups") or ()
        return {FileGroup(each["partitionPath"], each["fileId"]) for group in groups for each in group["slices"]}

    def metadata(self, commit: Instant) -> CommitMetadata:
        if content := self._contents.get(key := (commit.requested, "completed")):
            content.commit = content.commit or self._read_metadata(self._paths[key], commit)
            return content.commit
        if commit.requested not in self._metadata:
            self._metadata[commit.requested] = self.archive.metadata(commit)
        return self._metadata[commit.requested]

    def read_ahead(self) -> None:
        """Fetch the metadata of every active commit, several at once."""
        contents = ((c, self._contents.get((c.requested, "completed"))) for c in self.commits.values())
        unread = [partial(self.metadata, commit) for commit, content in contents if content and not content.commit]
        Executor(self.storage.parallel_calls).run(unread)

    @lazy
    def carried(self) -> Carried:
        """Where each source stands, and the tombstone files. Other engines' commits have neither, so look behind."""
        return next(filter(None, (self.metadata(commit).carried for commit in self._newest_first())), Carried())

    @lazy
    def earliest_retained(self) -> str | None:
        """The oldest commit that cleaning has left readable. A cleaning counts from the moment it is planned."""
        last = next((instant for instant in reversed(self.instants) if instant.action == "clean"), None)
        if last is None:
            return None
        if last.state != "completed":
            retained = (self.plan(last).get("earliestInstantToRetain") or {}).get("timestamp")
        elif path := self._paths.get((last.requested, "completed")):
            with blaming(self.storage, path):
                retained = records.decode(self.storage.get(path)).get("earliestCommitToRetain")
        else:
            retained = self.archive.earliest_retained(last)
        return str(retained or next((time for time in self.commits if (time, "completed") in self._paths), "")) or None

    def _read_metadata(self, path: str, commit: Instant) -> CommitMetadata:
        with blaming(self.storage, path):
            try:
                # Hudi takes an empty file for a commit of nothing, but a replace must say what it replaced.
                if not (content := self.storage.get(path)) and commit.action == "replacecommit":
                    raise ValueError("it is empty")
                return CommitMetadata.of(records.decode(content))
            except FileNotFoundError:
                if commit.requested not in self.archive.instants:
                    raise
        return self.archive.metadata(commit)  # archived since we listed it

    def _newest_first(self) -> Iterator[Instant]:
        yield from reversed(self.by_completion)
        yield from reversed(self.reaching("").by_completion)

    @lazy
    def _began_here(self) -> bool:
        return all(self.metadata(commit).is_first for commit in self.by_completion[:1])

    @lazy
    def _rollbacks(self) -> list[Instant]:
        return [instant for instant in self.instants if instant.action == "rollback"]

    def _target(self, rollback: Instant) -> str:
        content = self._contents.get((rollback.requested, "requested")) or _Content()
        if content.rolls_back is None:
            content.rolls_back = (self.plan(rollback).get("instantToRollback") or {}).get("commitTime", "")
        return content.rolls_back

    @lazy
    def _by_requested(self) -> dict[str, Instant]:
        return {instant.requested: instant for instant in self.instants}


@dataclass(frozen=True)
class Moment:
    """Which commits a read sees: all, those requested by a time, or those completed by a point."""

    timeline: Timeline
    requested_by: str | None = None
    completed_by: tuple[str, str] | None = None  # compared with `Instant.completion`
    without: str | None = None

    def shows(self, time: str) -> bool:
        return (
            self.timeline.is_committed(time)
            and time != self.without
            and (self.requested_by is None or time <= self.requested_by)
            and (self.completed_by is None or (self.timeline.completion_of(time), time) <= self.completed_by)
        )

    def newest_first(self) -> Iterator[CommitMetadata]:
        shown = (commit for commit in reversed(self.timeline.by_completion) if self.shows(commit.requested))
        return map(self.timeline.metadata, shown)
