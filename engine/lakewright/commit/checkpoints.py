"""A source's checkpoint commits with its rows, and every later commit of ours carries it forward."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lakewright.errors import CheckpointConflictError, ConfigError
from lakewright.format import layout
from lakewright.interop.checkpoints import streamer_checkpoint
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage

# Hudi Streamer's checkpoint moves as a source's does, but is recorded under its own keys. No source has such a name.
STREAMER = "hudi:streamer"


def side_file_path(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ConfigError(f"{name!r} cannot name a side file. Use letters, digits, dots, hyphens and underscores.")
    return layout.join(layout.CHECKPOINTS, name)


@dataclass(frozen=True, slots=True)
class CheckpointMove:
    """Moves one source from `start` (None before its first batch) to `end`.

    `end` is copied into every later commit, so anything large belongs in `side_files`, which `end` can name.
    """

    source: str
    start: str | None
    end: str
    side_files: Mapping[str, bytes] = field(default_factory=dict)


def moved(timeline: Timeline, moves: Sequence[CheckpointMove]) -> dict[str, str]:
    """Every source's checkpoint after these moves."""
    for move in moves:
        stands = (
            streamer_checkpoint(timeline)
            if move.source == STREAMER
            else timeline.extra_metadata.checkpoints.get(move.source)
        )
        if stands != move.start:
            raise CheckpointConflictError(
                f"Another process took rows from source {move.source!r} into {timeline.storage.location} first. "
                "None of this batch was written; read the source again from its new checkpoint."
            )
    return {
        **timeline.extra_metadata.checkpoints,
        **{move.source: move.end for move in moves if move.source != STREAMER},
    }


def streamer_end(moves: Sequence[CheckpointMove]) -> str | None:
    return next((move.end for move in moves if move.source == STREAMER), None)


def put_side_files(storage: Storage, moves: Sequence[CheckpointMove]) -> None:
    """A failed commit's stay, since a retry may have taken them over."""
    for name, content in (item for move in moves for item in move.side_files.items()):
        if not storage.put_if_absent(path := side_file_path(name), content) and storage.get(path) != content:
            raise ConfigError(f"{storage.location}/{path} exists with other content. Give each side file a new name.")
