"""Under `event_time`, the highest ordering value wins, and of equals the last to arrive."""

from lakewright.merge.record_merger import RecordMerger


class EventTimeMerger(RecordMerger):
    follows_precedence = True
    may_log_late_updates = True
