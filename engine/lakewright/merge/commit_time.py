"""Under `commit_time`, the last row to arrive wins."""

from lakewright.merge.record_merger import RecordMerger


class CommitTimeMerger(RecordMerger):
    """The precedence of such a table compares no column, so it needs only the default merge."""

    follows_precedence = True
