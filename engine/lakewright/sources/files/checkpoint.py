"""The files that a source has taken, kept in side files that its checkpoint names.

    checkpoint  {"version": 1, "segments": ["files-<id>.json", ...]}       oldest first; a later entry wins
                with "position", the highest given to a file, where files bring changes
    segment     {"files": {"<name>": [size, mtime_ns, ctime_ns, sha256]}}

Segments merge like the digits of a binary counter, so n files need at most log2(n) + 1 of them.
"""

import json
import uuid
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.sources.files.listing import Stamp

_VERSION = 1


@dataclass(frozen=True, slots=True)
class TakenFile:
    stamp: Stamp
    sha256: str


class TakenFiles:
    """One source's list. Segments never change, so each is read once however often the checkpoint moves."""

    def __init__(self, source: str) -> None:
        self._source = source
        self.checkpoint: str | None = None
        self.position = 0
        self._segments: dict[str, dict[str, TakenFile]] = {}

    def load(self, checkpoint: str | None, read_side_file: Callable[[str], bytes]) -> Mapping[str, TakenFile]:
        try:
            state: dict[str, Any] = json.loads(checkpoint) if checkpoint else {"version": _VERSION, "segments": []}
            if state["version"] != _VERSION:
                raise UnsupportedTableError(f"A later release wrote the checkpoint of {self._source!r}. Upgrade.")
            self._segments = {
                name: self._segments.get(name) or _decode(read_side_file(name)) for name in state["segments"]
            }
            self.position = int(state.get("position", 0))
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptTableError(
                f"The checkpoint of {self._source!r} is not a list of files. If it belongs to another kind of source, "
                "give this one a new name."
            ) from error
        self.checkpoint = checkpoint
        return ChainMap(*reversed(self._segments.values()))

    def move(self, added: Mapping[str, TakenFile], position: int, *, alone: bool = False) -> CheckpointMove:
        """From the loaded checkpoint to one that holds `added` too, or `alone`."""
        kept, files = [] if alone else list(self._segments), dict(added)
        while kept and len(self._segments[kept[-1]]) < 2 * len(files):
            files = self._segments[kept.pop()] | files
        name = f"files-{uuid.uuid4().hex}.json"
        end = json.dumps(
            {"version": _VERSION, "segments": [*kept, name]} | ({"position": position} if position else {})
        )
        return CheckpointMove(self._source, self.checkpoint, end, {name: _encode(files)})


def _encode(files: Mapping[str, TakenFile]) -> bytes:
    return json.dumps({"files": {name: [*file.stamp, file.sha256] for name, file in files.items()}}).encode()


def _decode(content: bytes) -> dict[str, TakenFile]:
    return {name: TakenFile(Stamp(*stamp), sha256) for name, (*stamp, sha256) in json.loads(content)["files"].items()}
