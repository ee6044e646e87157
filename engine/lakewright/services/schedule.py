"""The step that all services share: from a plan to an instant that this process owns."""

from collections.abc import Callable, Iterator

from lakewright.commit.transaction import Committer, Transaction
from lakewright.snapshot.snapshot import Snapshot

# Gives the requested instant's content, or None if there is nothing to do.
Planner = Callable[[Snapshot], bytes | None]


def unfinished(committer: Committer, action: str) -> Iterator[Transaction]:
    """Take over, oldest first, the plans that earlier runs left. Finish each before asking for the next."""
    while True:
        with committer.locked():
            snapshot = committer.snapshot()
            if not (pending := snapshot.timeline.pending(action)):
                return
            transaction = committer.resume(snapshot, pending[0])
        yield transaction


def schedule(committer: Committer, action: str, planner: Planner) -> Transaction | None:
    """Planning lists the table, so it runs outside the lock, and again inside only if the timeline moved."""
    planned_from = committer.snapshot()
    plan = planner(planned_from)
    if plan is None:
        return None
    with committer.locked():
        snapshot = committer.snapshot()
        if snapshot.timeline == planned_from.timeline:
            return committer.request(planned_from, action, plan)
        plan = planner(snapshot)
        return None if plan is None else committer.request(snapshot, action, plan)


def runs(committer: Committer, action: str, planner: Planner) -> Iterator[Transaction]:
    """What earlier runs left, then what the table needs now."""
    yield from unfinished(committer, action)
    if transaction := schedule(committer, action, planner):
        yield transaction
