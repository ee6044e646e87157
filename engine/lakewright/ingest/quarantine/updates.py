"""A commit adds its bad rows to the quarantine, and takes out those of the files that it reads again."""

from collections.abc import Sequence

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.ingest.quarantine.store import Quarantine, QuarantinedRow
from lakewright.ingest.subscriptions import StoredCheckpoint
from lakewright.table import Table


def quarantine_moves(
    table: Table, stored: StoredCheckpoint, added: Sequence[QuarantinedRow] = (), superseded: Sequence[str] = ()
) -> list[CheckpointMove]:
    """Return the moves for a commit of the source. One that was renamed also takes its rows along."""
    former = stored.former.name if stored.former and stored.former.has_same_input else None
    if not (added or superseded or former):
        return []
    checkpoints, prefixes = table.checkpoints(), tuple(f"{name}: " for name in superseded)
    own = Quarantine(stored.source, checkpoints, table.read_side_file)
    inherited = Quarantine(former, checkpoints, table.read_side_file) if former else None
    if superseded or inherited:
        kept = [row for row in (*own, *(inherited or ())) if not row.rejected.position.startswith(prefixes)]
        if inherited or len(kept) < len(own):
            return [own.holding([*kept, *added]), *([inherited.holding([])] if inherited else ())]
    return [own.adding(added)] if added else []
