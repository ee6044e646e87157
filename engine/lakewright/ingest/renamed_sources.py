"""A source that is renamed goes on from the checkpoint that it had under its former name.

That checkpoint stays. The first commit under the new name sets `SOURCE:follows` to a digest of it, which tells that it
has been overtaken, even if its name comes back.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.config.project import INITIAL_LOAD, TableConfig
from lakewright.config.source import SourceConfig
from lakewright.sources.source import Neighbour

_FOLLOWS = ":follows"


class FormerName(NamedTuple):
    """`has_same_input` is false if the source's patterns changed with its name, so that it may be another source."""

    name: str
    checkpoint: str
    has_same_input: bool
    note: str | None  # as the new name has it now

    def moves(self, source: str) -> list[CheckpointMove]:
        """The first move changes nothing, and fails if a process that still has the former name has gone on."""
        guard = CheckpointMove(self.name, self.checkpoint, self.checkpoint)
        return [guard, CheckpointMove(source + _FOLLOWS, self.note, _digest(self.name, self.checkpoint))]


def former_name(checkpoints: Mapping[str, str], config: TableConfig, source: SourceConfig) -> FormerName | None:
    """Find the name, no longer in the project file, under which the source's latest checkpoint is stored."""
    unlisted = [name for name in checkpoints if ":" not in name and name not in (INITIAL_LOAD, *config.sources)]
    if not unlisted or source.name not in config.sources:
        return None
    followers = {note: name.removesuffix(_FOLLOWS) for name, note in checkpoints.items() if name.endswith(_FOLLOWS)}
    states = {name: state for name in unlisted if _is_of_its_kind(state := _parsed(checkpoints[name]), source)}
    same = [name for name, state in states.items() if source.kafka or state.get("files") == list(source.files)]

    def follower(name: str) -> str | None:
        return followers.get(_digest(name, checkpoints[name]))

    if (name := source.name) in checkpoints:
        for _ in states:
            name = str(follower(name)) if follower(name) in states else name
    elif exact := [each for each in same if not follower(each)]:
        name = max(exact, key=lambda each: sum(states[each].get("offsets", {}).values()))
    elif len(others := [each for each in states if not follower(each)]) == 1:
        [name] = others
    if name == source.name:
        return None
    has_same_input = name in same or "files" not in states[name]  # an earlier release did not record its patterns
    return FormerName(name, checkpoints[name], has_same_input, checkpoints.get(source.name + _FOLLOWS))


def neighbours(checkpoints: Mapping[str, str], config: TableConfig, source: SourceConfig) -> tuple[Neighbour, ...]:
    """Return the table's other lists of taken files, since files may pass from one source to another."""
    listed = {each.name: each for each in (config.initial_load, *config.sources.values()) if each}
    names = (name for name in checkpoints if source.files and name != source.name and ":" not in name)
    lists = (name for name in names if "segments" in _parsed(checkpoints[name]))
    return tuple(Neighbour(checkpoints[name], listed.get(name)) for name in lists)


def _is_of_its_kind(state: Mapping[str, Any], source: SourceConfig) -> bool:
    if source.kafka:
        return state.get("topic") == source.kafka.topic and "offsets" in state
    return "segments" in state and ("files" not in state or state.get("format") == source.format)


def _parsed(checkpoint: str) -> Mapping[str, Any]:
    """A program may have stored any text under a name of its own."""
    with suppress(ValueError):
        if isinstance(state := json.loads(checkpoint), dict):
            return state
    return {}


def _digest(name: str, checkpoint: str) -> str:
    return hashlib.sha256(f"{name}:{checkpoint}".encode()).hexdigest()[:16]
