"""Checkpoints name these files. They hold what is too large for a commit, and the rows of each quarantine."""

from collections.abc import Iterable

from lakewright.format import layout
from lakewright.format.commits import ExtraMetadata
from lakewright.side_files.kind import RetainedCommits, SideFileKind

# A checkpoint's file is put just before its commit, so a young one may be about to be named.
_YOUNG_SECONDS = 3600


class CheckpointFiles(SideFileKind):
    def unreferenced(self, retained: RetainedCommits) -> list[str]:
        timeline, storage = retained.timeline, retained.timeline.storage
        old = storage.now() - _YOUNG_SECONDS
        stored = [entry.name for entry in storage.list(self.folder) if not entry.is_folder and entry.modified < old]
        if names := _not_named_by(retained.endpoints, stored):
            later = [commit for commit in timeline.by_completion if commit.last_time > retained.since]
            timeline.read_ahead(later)
            names = _not_named_by(filter(None, (timeline.metadata(commit).extra_metadata for commit in later)), names)
        return [layout.join(self.folder, name) for name in names]

    def is_referenced_again(self, path: str, latest: ExtraMetadata) -> bool:
        """A retry takes over the file that its failed attempt left."""
        return not _not_named_by([latest], [path.rpartition("/")[2]])


def _not_named_by(commits: Iterable[ExtraMetadata], names: list[str]) -> list[str]:
    checkpoints = "\n".join({checkpoint for commit in commits for checkpoint in commit.checkpoints.values()})
    return [name for name in names if name not in checkpoints]
