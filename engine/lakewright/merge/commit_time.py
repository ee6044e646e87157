"""Under `commit_time`, the last row to arrive wins."""

from lakewright.merge.key_versions import KeyVersions, MergeResult
from lakewright.merge.record_merger import RecordMerger, RowConformer


class CommitTimeMerger(RecordMerger):
    def merge(self, versions: KeyVersions, conformer: RowConformer) -> MergeResult:
        return versions.winners(versions.positions)
