"""When two columns become one, a null under the new name may have been sent on purpose, or may only be a gap."""

import sys
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Set

import pyarrow.compute as pc

from lakewright.context import TableContext
from lakewright.read.request import ReadRequest
from lakewright.read.scan import Scan
from lakewright.schema.meta import COMMIT_TIME
from lakewright.schema.renames import Renames, as_spelt, folded_paths
from lakewright.snapshot.snapshot import Snapshot
from lakewright.snapshot.timeline import Moment
from lakewright.text import counted


def doubtful_nulls(
    snapshot: Snapshot,
    context: TableContext,
    renames: Renames,
    superseded: Mapping[str, tuple[str, int]],
    sure: Set[str],
) -> Iterator[str]:
    """Describe the rows that keep their old value, though they were written when the table had both columns."""
    paths = folded_paths(snapshot.schema)
    for old in sorted(paths & renames.names.keys()):
        last_commit, row = superseded.get(old, ("~", sys.maxsize))
        if (new := renames.new_path(old)) == old or new not in paths or new in sure or row < sys.maxsize:
            continue
        names, first_commit = [as_spelt(snapshot.schema, path) for path in (old, new)], _first_with(snapshot, new)
        former, present = (pc.field(*name.split(".")) for name in names)
        is_within = (pc.field(COMMIT_TIME) >= first_commit) & (pc.field(COMMIT_TIME) <= last_commit)
        request = ReadRequest.of(
            snapshot, context, [COMMIT_TIME], None, is_within & former.is_valid() & present.is_null()
        )
        if count := Scan(request.schema, request.rows()).count():
            yield f"{names[1]!r} is null in {counted(count, 'row')} with a value under {names[0]!r}."


def _first_with(snapshot: Snapshot, path: str) -> str:
    """Return the commit that added a column, or empty text if that is older than the active timeline."""
    timeline = snapshot.timeline
    commits = [each for each in timeline.by_completion if each.requested in timeline.commits]
    moments = [Moment(timeline, completed_by=each.completion) for each in commits]
    first = bisect_left(moments, True, key=lambda moment: path in folded_paths(snapshot.at(moment).schema))
    return commits[first].requested if 0 < first < len(commits) else ""
