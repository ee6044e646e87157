"""An orphan is a data file that belongs to no commit, and to no work under way."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from lakewright.commit.cleanup import never_committed, planned_logs
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.log_writers import is_rolled_back
from lakewright.snapshot.timeline import Timeline


class Orphans(NamedTuple):
    """The timeline shows that the `failed` were written in vain. The `unexplained` may be a lost commit's."""

    failed: list[DataFile]
    unexplained: list[DataFile]


def classify(candidates: Iterable[DataFile], timeline: Timeline) -> Orphans:
    """Find the orphans. Load `timeline` after listing the files, so that it has any write that is under way."""
    orphans = Orphans([], [])
    stored = cache(lambda partition: {entry.name for entry in timeline.storage.list(partition)})
    candidates = [
        file for file in candidates if not timeline.get(file.instant) or _is_from_failed_attempt(file, timeline, stored)
    ]
    if not candidates:
        return orphans
    past = timeline.with_archive_since(min(file.instant for file in candidates))
    planned = planned_logs(timeline)
    for file in (file for file in candidates if file.name not in planned):
        if _is_from_failed_attempt(file, past, stored) or file.instant in past.discarded:
            orphans.failed.append(file)
        elif never_committed(past, file.instant):
            is_explained = past.rollbacks_of(file.instant) or _is_rolled_back_log(file, timeline)
            (orphans.failed if is_explained else orphans.unexplained).append(file)
    return orphans


def _is_rolled_back_log(file: DataFile, timeline: Timeline) -> bool:
    return not timeline.dialect.names_its_writer(file.parsed) and (
        not file.size or is_rolled_back(file, timeline.storage)
    )


def _is_from_failed_attempt(file: DataFile, timeline: Timeline, stored: Callable[[str], set[str]]) -> bool:
    """Tell whether a commit of ours has the file's time, and names another attempt's file in its place."""
    if file.is_log:
        return False
    if not (commit := timeline.commits.get(file.instant)) or not (metadata := timeline.metadata(commit)).extra_metadata:
        return False
    named = {each.name for each in metadata.files if each.partition == file.partition}
    if file.parsed.is_task_output:
        return file.name not in named
    same_group = {name for name in named if name.startswith(f"{file.parsed.file_id}_")}
    return file.name not in named and bool(same_group) and same_group <= stored(file.partition)
