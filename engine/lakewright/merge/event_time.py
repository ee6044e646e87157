"""Under `event_time`, the highest ordering value wins, and of equals the last to arrive."""

from lakewright.merge.record_merger import RecordMerger


class EventTimeMerger(RecordMerger):
    may_log_late_updates = True
