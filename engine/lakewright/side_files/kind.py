"""Every kind of side file has this interface."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from lakewright.format import layout
from lakewright.format.commits import ExtraMetadata
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage


class Damage(NamedTuple):
    """A side file is damaged. `instant` is the commit that needs it, and is None if the file can be made again."""

    path: str
    problem: str
    instant: str | None = None
    remedy: str = ""


class RetainedCommits(NamedTuple):
    """A cleaning keeps the commits that completed from `since` on, and those with a savepoint.

    `endpoints` has the extra metadata of the first, of the last, and of each savepoint.
    """

    timeline: Timeline
    since: str
    endpoints: list[ExtraMetadata]


@dataclass(frozen=True)
class SideFileKind:
    """A kind is the side files in one folder. A subclass overrides the methods that apply to its files.

    Attributes:
        named_after_instant: Each name starts with the time of the instant that wrote it, and goes if that is undone.
        copied_by_migration: A migration copies the files as they are.
    """

    folder: str
    named_after_instant: bool = False
    copied_by_migration: bool = False

    def paths(self, storage: Storage) -> list[str]:
        return [layout.join(self.folder, entry.name) for entry in storage.list(self.folder) if not entry.is_folder]

    def is_complete(self, storage: Storage, commit: ExtraMetadata) -> bool:
        """Tell whether all that a commit names is still stored, which a savepoint and a restore require."""
        return True

    def unreferenced(self, retained: RetainedCommits) -> Iterable[str]:
        """Find the files that only commits before the retained ones name. Cleaning deletes them under the lock."""
        return ()

    def is_referenced_again(self, path: str, latest: ExtraMetadata) -> bool:
        """Tell, under the lock, whether a commit has taken over a file that `unreferenced` found."""
        return False

    def remove_garbage(self, snapshot: Snapshot) -> None:
        """Delete the useless files of a kind that no commit names. Cleaning calls this without the lock."""

    def find_damage(self, snapshot: Snapshot) -> Iterable[Damage]:
        """Check the files for the doctor."""
        return ()


def instant_of(path: str) -> str:
    """Return the time with which a file's name starts."""
    return re.split(r"\D", path.rpartition("/")[2], maxsplit=1)[0]
