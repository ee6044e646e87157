"""The step that all services share: from a plan to an instant that this process owns."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from lakewright.commit.committer import Committer
from lakewright.commit.ownership import await_verdict
from lakewright.commit.transaction import Transaction
from lakewright.errors import CorruptTableError
from lakewright.snapshot.snapshot import Snapshot

# Gives the requested instant's content, or None if there is nothing to do.
Planner = Callable[[Snapshot], bytes | None]


def unfinished(committer: Committer, action: str) -> Iterator[Transaction]:
    """Take over, oldest first, the plans that earlier runs left. Finish each before asking for the next."""
    while pending := committer.snapshot().timeline.pending(action):
        await_verdict(committer.storage, committer.clock, pending[0])
        with committer.locked():
            snapshot = committer.snapshot()
            if not (pending := snapshot.timeline.pending(action)):
                return
            transaction = Transaction.resume(committer, snapshot, pending[0])
        yield transaction


def schedule(committer: Committer, action: str, planner: Planner) -> Transaction | None:
    """Planning lists the table, so it runs outside the lock, and again inside only if the timeline moved."""
    planned_from, plan = committer.snapshot(), None
    with suppress(CorruptTableError):  # a cleaning may have run meanwhile; true damage shows again below
        if (plan := planner(planned_from)) is None:
            return None
    with committer.locked():
        snapshot = committer.snapshot()
        if plan is not None and snapshot.timeline == planned_from.timeline:
            return Transaction.request(committer, planned_from, action, plan)
        plan = planner(snapshot)
        return None if plan is None else Transaction.request(committer, snapshot, action, plan)


def runs(committer: Committer, action: str, planner: Planner) -> Iterator[Transaction]:
    """What earlier runs left, then what the table needs now."""
    yield from unfinished(committer, action)
    if transaction := schedule(committer, action, planner):
        yield transaction
    else:  # taking the lock may have brought out a plan whose process died while publishing it
        yield from unfinished(committer, action)
