"""Higher packages plug into every commit through these interfaces."""

from typing import TYPE_CHECKING, Protocol

from lakewright.format.commits import ExtraMetadata
from lakewright.format.instants import Instant
from lakewright.snapshot.timeline import Timeline

if TYPE_CHECKING:
    from lakewright.commit.committer import Committer


class OtherEngines(Protocol):
    """Holds the rules for sharing a table with other engines. `interop` implements it."""

    def refuse_if_unlocked(self, timeline: Timeline, own: str = "") -> None:
        """Raise BusyError if one may be at work without the table's lock. `own` is the caller's pending instant."""

    def is_abandoned(self, timeline: Timeline, pending: Instant) -> bool:
        """Whether no process of any engine works on a pending instant."""

    def carry_forward(self, extra: ExtraMetadata, now: Timeline, instant: str) -> ExtraMetadata:
        """Add what the commit `instant` must repeat of their state."""

    def owns_checkpoint(self, source: str) -> bool:
        """Whether a source's checkpoint is stored under another engine's keys, where that engine looks for it."""

    def checkpoint(self, timeline: Timeline) -> str | None:
        """Return the checkpoint that is stored under their keys."""

    def move_checkpoint(self, extra: ExtraMetadata, now: Timeline, end: str) -> ExtraMetadata:
        """Record a new checkpoint under their keys."""


class CommitListener:
    """Keeps something that is derived from the table in step with it. It hears of every transaction."""

    def before_commit(self, committer: "Committer", now: Timeline, completed: Instant, content: bytes) -> None:
        """Runs under the lock, just before the completed file is published. An error here fails the commit."""

    def after_commit(self, completed: Instant) -> None:
        """Runs once the lock is released. An error here is only logged, so the next call must catch up."""

    def before_undo(self, committer: "Committer", requested: str) -> None:
        """Runs while an instant that `before_commit` may have seen is still pending, but can no longer complete."""
