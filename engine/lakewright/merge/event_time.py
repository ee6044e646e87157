"""Under `event_time`, the highest ordering value wins, and of equals the last to arrive."""

from lakewright.merge.key_versions import KeyVersions, MergeResult
from lakewright.merge.record_merger import RecordMerger, RowConformer


class EventTimeMerger(RecordMerger):
    may_log_late_updates = True

    def merge(self, versions: KeyVersions, conformer: RowConformer) -> MergeResult:
        return versions.winners(versions.positions)
