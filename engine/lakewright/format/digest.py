"""A digest holds what all commits so far say of the files that are still stored, so a plan need not read them.

It is gzipped JSON, named `<through>.json.gz`. Archival writes one, and it never changes.
"""

import gzip
import json
import re
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from lakewright.execution.lazy import lazy
from lakewright.format import layout, records
from lakewright.format.commits import FileNotes, WrittenFile
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.storage import Entry, Storage

# The fields that are stored as they are, in their order.
_PLAIN_FIELDS = ("through", "settled", "earliest_retained", "completions", "replaced", "pending")


@dataclass(frozen=True, slots=True)
class Digest:
    through: str  # it covers the commits that completed by this time
    settled: str  # nothing that was requested before this time was pending
    earliest_retained: str
    completions: Mapping[str, str]  # of every commit that has a stored file
    files: Sequence[WrittenFile]
    replaced: Sequence[tuple[str, str, str]]  # of those files' groups: partition, file id, and when it was replaced
    pending: Sequence[str]  # it covers none of these, though in version 6 they complete under their earlier times

    @classmethod
    def decode(cls, content: bytes) -> Self:
        with records.damage_as_value_error():
            fields = json.loads(gzip.decompress(content))
            files = [
                WrittenFile(partition, name, 0, size, None, FileNotes.of(notes))
                for partition, name, size, notes in fields["files"]
            ]
            fields["replaced"] = list(map(tuple, fields["replaced"]))
            return cls(files=files, **{name: fields[name] for name in _PLAIN_FIELDS})

    def encode(self) -> bytes:
        fields = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        fields["files"] = [(file.partition, file.name, file.end, file.notes.to_json()) for file in self.files]
        return gzip.compress(json.dumps(fields).encode(), compresslevel=3, mtime=0)

    def covers(self, commit: Instant) -> bool:
        return commit.last_time <= self.through and commit.requested not in self.pending

    def without(self, commits: Set[str]) -> Self:
        """Return the digest as it would be had these commits never been made."""
        if not commits:
            return self
        completions = {time: end for time, end in self.completions.items() if time not in commits}
        named = ((file, DataFileName.parse(file.name)) for file in self.files)
        files = [file for file, name in named if name and (file.notes.commit or name.commit) not in commits]
        replaced = [each for each in self.replaced if each[2] not in commits]
        return replace(self, completions=completions, files=files, replaced=replaced)


def digest_path(through: str) -> str:
    return layout.join(layout.DIGESTS, f"{through}.json.gz")


class _DigestCache:
    """A digest never changes, so the latest is read once for as long as its table is open."""

    last: tuple[Entry, Digest] | None = None


class Digests:
    """`latest` is the last time on the timeline. A later digest may lack files that this timeline still needs."""

    def __init__(self, storage: Storage, latest: str) -> None:
        self._storage, self._latest = storage, latest

    @lazy
    def stored(self) -> dict[str, Entry]:
        found = ((re.fullmatch(r"(\d+)\.json\.gz", entry.name), entry) for entry in self._storage.list(layout.DIGESTS))
        return {match[1]: entry for match, entry in found if match}

    @lazy
    def usable(self) -> Digest | None:
        time = max((time for time in self.stored if time <= self._latest), default=None)
        if time is None:
            return None
        cache = self._storage.caches.of(_DigestCache)
        if (last := cache.last) and last[0] == self.stored[time]:
            return last[1]
        # If it is damaged, or a later one has just replaced it, the commits say the same more slowly.
        with suppress(FileNotFoundError, ValueError):
            digest = Digest.decode(self._storage.get(digest_path(time)))
            cache.last = self.stored[time], digest
            return digest
        return None
