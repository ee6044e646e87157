"""A source's checkpoint commits with its rows, and every later commit of ours carries it forward."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from lakewright.commit.committer import OtherEngines
from lakewright.errors import CheckpointConflictError, ConfigError
from lakewright.format import layout
from lakewright.format.commits import ExtraMetadata
from lakewright.format.interop_state import STREAMER
from lakewright.snapshot.timeline import Timeline

# A checkpoint whose name starts so is no source's, but a record that must commit, and be restored, with the rows.
OWN_PREFIX = "lakewright:"
# This one holds how all the sources spell names and values.
SPELLINGS = f"{OWN_PREFIX}spellings"
# This one holds the latest commit that renamed a column.
LAST_RENAME = f"{OWN_PREFIX}last_rename"
# This one says which joined columns may have kept an old value over a null, until somebody has checked the rows.
DOUBTFUL_NULLS = f"{OWN_PREFIX}doubtful_nulls"


def side_file_path(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise ConfigError(f"{name!r} cannot name a side file. Use letters, digits, dots, hyphens and underscores.")
    return layout.join(layout.CHECKPOINTS, name)


@dataclass(frozen=True, slots=True)
class CheckpointMove:
    """This moves one source from `start` (None before its first batch) to `end`.

    `end` is copied into every later commit, so anything large belongs in `side_files`, which `end` can name.
    """

    source: str
    start: str | None
    end: str
    side_files: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class CheckpointUpdate:
    """This checks the checkpoint moves of one write, and contributes them to its commit."""

    moves: Sequence[CheckpointMove]
    other_engines: OtherEngines

    def __post_init__(self) -> None:
        for name in (name for move in self.moves for name in move.side_files):
            side_file_path(name)  # refuses a bad name before anything is written

    def check(self, now: Timeline) -> None:
        """Raise unless each source still stands where its move starts."""
        for move in self.moves:
            stored = now.extra_metadata.checkpoints.get(move.source)
            if move.source == STREAMER:
                stored = self.other_engines.streamer_checkpoint(now)
            if stored != move.start:
                raise CheckpointConflictError(
                    f"Another process took rows from source {move.source!r} into {now.storage.location} first. "
                    "None of this batch was written; read the source again from its new checkpoint."
                )

    def contribute(self, extra: ExtraMetadata, now: Timeline) -> ExtraMetadata:
        """Record where each move ends. A failed commit leaves its side files, as a retry may have taken them over."""
        storage = now.storage
        for move in self.moves:
            for name, content in move.side_files.items():
                if not storage.put_if_absent(path := side_file_path(name), content) and storage.get(path) != content:
                    where = f"{storage.location}/{path}"
                    raise ConfigError(f"{where} exists with other content. Give each side file a new name.")
            if move.source == STREAMER:
                extra = self.other_engines.move_streamer(extra, now, move.end)
            else:
                extra = replace(extra, checkpoints={**extra.checkpoints, move.source: move.end})
        return extra
