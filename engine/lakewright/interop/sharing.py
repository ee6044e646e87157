"""This module opens a table for commits, under the rules for sharing it with other engines."""

from collections.abc import Sequence
from dataclasses import dataclass

from lakewright.commit.committer import CommitListener, Committer
from lakewright.commit.metadata_updater import MetadataListener
from lakewright.context import TableContext
from lakewright.format.instants import Instant
from lakewright.interop import checkpoints
from lakewright.interop.writers import OtherWriters
from lakewright.snapshot.timeline import Timeline


def open_committer(
    context: TableContext, listeners: Sequence[CommitListener] = (), take_turns: bool = False
) -> Committer:
    """With `take_turns`, other engines are known not to run meanwhile, whatever the policy says."""
    rules = SharingRules(take_turns or context.policy.outside_writers == "take_turns")
    return Committer(context, rules, [MetadataListener(), *listeners])


@dataclass(frozen=True)
class SharingRules:
    """This implements `OtherEngines` for Spark, Flink and Hudi Streamer."""

    take_turns: bool

    def refuse_if_unlocked(self, timeline: Timeline, own: str = "") -> None:
        OtherWriters(timeline, own, self.take_turns).refuse_if_unlocked()

    def is_abandoned(self, timeline: Timeline, pending: Instant) -> bool:
        return OtherWriters(timeline, take_turns=self.take_turns).is_abandoned(pending)

    carry_forward = staticmethod(checkpoints.carry_forward)
    streamer_checkpoint = staticmethod(checkpoints.streamer_checkpoint)
    move_streamer = staticmethod(checkpoints.move_streamer)
