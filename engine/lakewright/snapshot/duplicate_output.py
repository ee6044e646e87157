"""A task on a cluster may run twice, and its commit names the files of one run. The other's are duplicates."""

from lakewright.execution.lazy import lazy
from lakewright.format.instants import Instant
from lakewright.snapshot.files import DataFile
from lakewright.snapshot.timeline import Timeline


class DuplicateOutput:
    """Tells such files by their commit's list of files. A digest clears most without reading that."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._named: dict[str, set[tuple[str, str]]] = {}

    def __contains__(self, file: DataFile) -> bool:
        if not file.parsed.is_task_output or (place := (file.partition, file.name)) in self._digested:
            return False
        if file.instant not in self._named:
            files = self._timeline.metadata(commit).files if (commit := self._commit(file.instant)) else ()
            self._named[file.instant] = {(each.partition, each.name) for each in files}
        return bool(named := self._named[file.instant]) and place not in named

    def _commit(self, time: str) -> Instant | None:
        timeline = self._timeline
        is_digested = timeline.digest and time in timeline.digest.completions and not timeline.get(time)
        return timeline.find(time) if is_digested else timeline.commits.get(time)

    @lazy
    def _digested(self) -> set[tuple[str, str]]:
        digest = self._timeline.digest
        return {(each.partition, each.name) for each in digest.files} if digest else set()
