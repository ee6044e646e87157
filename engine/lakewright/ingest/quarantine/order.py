"""A replay records when its rows had arrived, so that older rows lose ties to them even if they are replayed later."""

import json
from collections.abc import Collection, Sequence
from uuid import uuid4

from lakewright.commit.checkpoints import OWN_PREFIX, CheckpointMove
from lakewright.snapshot.snapshot import Snapshot
from lakewright.table import Table

_LAST_REPLAY = f"{OWN_PREFIX}last_replay"


def replay_note(table: Table, after: str, tried: Sequence[str], still_bad: Collection[str]) -> CheckpointMove:
    """`tried` are the positions of one batch's rows, in order. The id tells two like replays apart."""
    are_bad = [position in still_bad for position in tried]
    note = json.dumps({"after": after, "overtook": are_bad != sorted(are_bad), "id": uuid4().hex})
    checkpoints = Snapshot.load(table.context.storage).timeline.extra_metadata.checkpoints
    return CheckpointMove(_LAST_REPLAY, checkpoints.get(_LAST_REPLAY), note)


def later_replays(table: Table, after: str) -> list[str]:
    """Return the commits that replayed rows which had arrived later than those that were set aside `after`."""
    timeline = Snapshot.load(table.context.storage).timeline
    if _LAST_REPLAY not in timeline.extra_metadata.checkpoints:
        return []
    timeline, first_commits = timeline.with_archive_since(after), dict[str, str]()
    for commit in timeline.by_completion:
        if (extra := timeline.metadata(commit).extra_metadata) and (note := extra.checkpoints.get(_LAST_REPLAY)):
            first_commits.setdefault(note, commit.requested)
    notes = ((json.loads(note), time) for note, time in first_commits.items())
    return [time for note, time in notes if (note["after"], note["overtook"]) > (after, False)]
