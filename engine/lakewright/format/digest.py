"""A digest holds what all commits so far say of the files that are still stored, so a plan need not read them.

It is gzipped JSON, named `<through>.json.gz`. Archival writes one, and it never changes.
"""

import gzip
import json
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Self

from lakewright.format import layout, records
from lakewright.format.commits import FileNotes, WrittenFile
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant

_SUFFIX = ".json.gz"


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
            through, settled, earliest = fields["through"], fields["settled"], fields["earliest_retained"]
            replaced, pending = list(map(tuple, fields["replaced"])), fields["pending"]
            return cls(through, settled, earliest, fields["completions"], files, replaced, pending)

    def encode(self) -> bytes:
        fields = {
            "through": self.through,
            "settled": self.settled,
            "earliest_retained": self.earliest_retained,
            "completions": self.completions,
            "replaced": self.replaced,
            "pending": self.pending,
            "files": [(file.partition, file.name, file.end, file.notes.to_json()) for file in self.files],
        }
        return gzip.compress(json.dumps(fields).encode(), compresslevel=3, mtime=0)

    def covers(self, commit: Instant) -> bool:
        return commit.last_time <= self.through and commit.requested not in self.pending

    def without(self, commits: Set[str]) -> Self:
        """Return the digest as it would be had these commits never been made."""
        if not commits:
            return self
        return replace(
            self,
            completions={time: end for time, end in self.completions.items() if time not in commits},
            files=[
                file
                for file in self.files
                if (name := DataFileName.parse(file.name)) and (file.notes.commit or name.commit) not in commits
            ],
            replaced=[each for each in self.replaced if each[2] not in commits],
        )


def digest_path(through: str) -> str:
    return layout.join(layout.DIGESTS, through + _SUFFIX)


def digest_time(name: str) -> str | None:
    time = name.removesuffix(_SUFFIX)
    return time if time != name and time.isdigit() else None
