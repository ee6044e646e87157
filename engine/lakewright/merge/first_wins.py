"""Under `first_wins`, only a delete can follow a key's first row, and nothing can follow a delete."""

from datetime import timedelta

from lakewright.config.table import TablePolicy
from lakewright.merge.key_versions import KeyVersions, MergeResult
from lakewright.merge.precedence import first_rows
from lakewright.merge.record_merger import RecordMerger, RowConformer


class FirstWinsMerger(RecordMerger):
    deletes_are_final = True

    def merge(self, versions: KeyVersions, conformer: RowConformer) -> MergeResult:
        first = first_rows(versions.positions, versions.keys, versions.key_count)[versions.keys]
        deletes_first_row = versions.deleted & ~versions.deleted[first]
        return versions.winners(versions.positions[(versions.positions == first) | deletes_first_row])

    def record_ttl(self, policy: TablePolicy) -> timedelta | None:
        return policy.first_wins_ttl
