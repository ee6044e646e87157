"""The files that a source has taken are listed in side files, which its checkpoint names.

    checkpoint  {"version": 1, "segments": ["files-<id>.json", ...]}       oldest first; a later entry wins
                with "position", the highest given to a file, where files bring changes; see also `archive.py`
    segment     {"files": {"<name>": [size, mtime_ns, ctime_ns, sha256]}}

Segments merge like the digits of a binary counter, so n files need at most log2(n) + 1 of them.
"""

import json
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from lakewright.clock import Clock
from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.sources.files.listing import Stamp
from lakewright.sources.source import Checkpoint, Subscription

_VERSION = 1


class TakenFile(NamedTuple):
    stamp: Stamp
    sha256: str


class TakenFiles:
    """One source's list of files. Segments never change, so each is read once however often the checkpoint moves."""

    def __init__(self, source: str, clock: Clock) -> None:
        self._source, self._clock = source, clock
        self._segments: dict[str, dict[str, TakenFile]] = {}
        self.files: Mapping[str, TakenFile] = {}
        self.state: dict[str, Any] = {}

    def load(self, subscription: Subscription) -> None:
        checkpoint, read, known = subscription.checkpoint, subscription.read_side_file, self._segments
        try:
            state: dict[str, Any] = json.loads(checkpoint) if checkpoint else {"version": _VERSION, "segments": []}
            if state["version"] != _VERSION:
                raise UnsupportedTableError(f"A later release wrote the checkpoint of {self._source!r}. Upgrade.")
            self._segments = {name: known.get(name) or decode_segment(read(name)) for name in state["segments"]}
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptTableError(
                f"The checkpoint of {self._source!r} is not a list of files. If it belongs to another kind of source, "
                "give this one a new name."
            ) from error
        self.state, self.files = state, ChainMap(*reversed(self._segments.values()))

    def next_checkpoint(self, added: Mapping[str, TakenFile], *, alone: bool = False, **state: object) -> Checkpoint:
        """Return the loaded checkpoint with the files `added`, or with those `alone`. Empty `state` is left out."""
        kept, files = [] if alone else list(self._segments), dict(added)
        while kept and len(self._segments[kept[-1]]) < 2 * len(files):
            files = self._segments[kept.pop()] | files
        name = f"files-{self._clock.new_id().hex}.json"
        fields = {"version": _VERSION, "segments": [*kept, name], **state}
        text = json.dumps({key: value for key, value in fields.items() if value})
        return Checkpoint(text, {name: encode_segment(files)})


def encode_segment(files: Mapping[str, TakenFile]) -> bytes:
    return json.dumps({"files": {name: [*file.stamp, file.sha256] for name, file in files.items()}}).encode()


def decode_segment(content: bytes) -> dict[str, TakenFile]:
    return {name: TakenFile(Stamp(*stamp), sha256) for name, (*stamp, sha256) in json.loads(content)["files"].items()}
