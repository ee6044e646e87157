"""The files that a source has taken are listed in side files, which its checkpoint names.

    checkpoint  {"version": 2, "segments": ["files-<id>.json", ...], "files": [pattern, ...], "format": ...}
                The segments are oldest first, and a later entry wins. See also `archive.py` and `dms.py`.
                "inline": {"files-<id>.json": segment, ...} holds the small ones, which have no side file.
    segment     {"files": {"<name>": [size, mtime_ns, ctime_ns, sha256, length, sample, keys, ...]}}    see `TakenFile`

In version 1 an entry ends at `sha256`. Segments merge like the digits of a binary counter, so n files need at most
log2(n) + 1 of them.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lakewright.clock import Clock
from lakewright.config.source import SourceConfig
from lakewright.errors import CorruptTableError, UnsupportedTableError
from lakewright.sources.codecs.compression import compression_of
from lakewright.sources.files.content import Content
from lakewright.sources.files.listing import Stamp
from lakewright.sources.source import Checkpoint, ReadSideFile

_VERSION = 2
# Every commit copies the inline segments, but on S3 a side file costs two requests.
_MOST_INLINE_BYTES = 2048


class TakenFile(NamedTuple):
    """An entry with no content keeps a place for a file that is still open, or else asks for it to be taken anew."""

    stamp: Stamp
    content: Content = Content()
    place: int = 0  # in the order of arrival; all the names of one file share it
    last_place: int = 0  # the highest that had been given when its last rows were committed
    segment: str = ""  # the one that this commit wrote, by which it can be found
    is_open: bool = False  # its writer had not finished, so only its whole lines were taken
    was_reread: bool = False  # its rows were written again, as having arrived in that commit
    position: int = 0  # that of its first row, if it holds changes
    layout: Sequence[int] = ()  # that of its last row, if it has no header


class TakenFiles:
    """One source's list of files. Segments never change, so each is read once however often the checkpoint moves."""

    def __init__(self, config: SourceConfig, clock: Clock) -> None:
        self._config, self._clock = config, clock
        self._segments: dict[str, dict[str, TakenFile]] = {}
        self.files: dict[str, TakenFile] = {}
        self.state: dict[str, Any] = {}

    def load(self, checkpoint: str | None, read: ReadSideFile) -> None:
        segments, files = {}, dict[str, TakenFile]()
        try:
            state: dict[str, Any] = json.loads(checkpoint) if checkpoint else {"version": _VERSION, "segments": []}
            if state["version"] > _VERSION:
                raise UnsupportedTableError(f"A later release wrote the checkpoint of {self._config.name!r}. Upgrade.")
            if list(self._segments) != state["segments"]:
                for name in state["segments"]:
                    known = self._segments.get(name)
                    segments[name] = known or decode_segment(_content_of(name, state, read), name, len(files))
                    files |= segments[name]
                self._segments, self.files = segments, files
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptTableError(
                f"The checkpoint of {self._config.name!r} is not a list of files. If it belongs to another kind of "
                "source, give this one a new name."
            ) from error
        self.state = state

    @property
    def has_other_patterns(self) -> bool:
        return self.state.get("files") != list(self._config.files)

    def new_segment(self) -> str:
        return f"files-{self._clock.new_id().hex}.json"

    def next_place(self) -> int:
        """Places are times, so that they stay apart when one source takes over another's files."""
        highest = max((file.last_place for file in self.files.values()), default=0)
        return max(highest + 1, int(self._clock.now().timestamp() * 10**6))

    def next_checkpoint(
        self, added: Mapping[str, TakenFile], segment: str = "", *, alone: bool = False, **state: object
    ) -> Checkpoint:
        """Return the loaded checkpoint with the files `added`, or with those `alone`. Empty `state` is left out."""
        kept, files, segment = [] if alone else list(self._segments), dict(added), segment or self.new_segment()
        while kept and len(self._segments[kept[-1]]) < 2 * len(files):
            files = self._segments[kept.pop()] | files
        fields = {"version": _VERSION, "segments": [*kept, segment], "files": self._config.files}
        fields = self.state | fields | {"format": self._config.format} | state
        return _with_last_segment(fields, files)


def with_changed_files(
    checkpoint: Checkpoint, change: Callable[[dict[str, TakenFile]], Mapping[str, TakenFile]]
) -> Checkpoint:
    """Change the files of the segment that a checkpoint adds, before it is committed."""
    state = json.loads(checkpoint.text)
    content = _content_of(state["segments"][-1], state, checkpoint.side_files.__getitem__)
    return _with_last_segment(state, change(decode_segment(content)))


def _with_last_segment(state: Mapping[str, Any], files: Mapping[str, TakenFile]) -> Checkpoint:
    *kept, name = state["segments"]
    inline = {each: segment for each, segment in state.get("inline", {}).items() if each in kept}
    side_files = {name: encode_segment(files)}
    if len(side_files[name]) <= _MOST_INLINE_BYTES:
        inline[name] = json.loads(side_files.pop(name))
    fields = {**state, "inline": inline}
    return Checkpoint(json.dumps({key: value for key, value in fields.items() if value}), side_files)


def _content_of(segment: str, state: Mapping[str, Any], read: ReadSideFile) -> bytes:
    inline = state.get("inline", {})
    return json.dumps(inline[segment]).encode() if segment in inline else read(segment)


def commit_of(file: TakenFile, history: Mapping[str, Mapping[str, str]]) -> str | None:
    """Find the commit that took the file's last rows. A migrated table's history lacks it."""
    ending = f'"{file.segment}"]'
    return next((commit for commit, changed in history.items() if any(ending in t for t in changed.values())), None)


def encode_segment(files: Mapping[str, TakenFile]) -> bytes:
    entries = {name: [*stamp, *content, *rest] for name, (stamp, content, *rest) in files.items()}
    return json.dumps({"files": entries}, separators=(",", ":")).encode()


def decode_segment(content: bytes, segment: str = "", earlier_files: int = 0) -> dict[str, TakenFile]:
    entries, files = json.loads(content)["files"], {}
    for place, (name, (size, mtime_ns, ctime_ns, sha256, *rest)) in enumerate(entries.items(), earlier_files + 1):
        # Version 1 lists files in the order of their arrival, and all of a segment's came by the commit that wrote it.
        rest = rest or [-1 if compression_of(name) else size, (), 0, place, earlier_files + len(entries), segment]
        length, sample, keys, *rest = rest
        files[name] = TakenFile(Stamp(size, mtime_ns, ctime_ns), Content(sha256, length, tuple(sample), keys), *rest)
    return files
