"""This module lists the files of a table's active timeline, and remembers what has been read of them."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar, cast

from lakewright.format import layout
from lakewright.format.instants import WRITE_ACTIONS, Instant, State
from lakewright.storage import Entry, Storage
from lakewright.storage.committed import error_context

_Value = TypeVar("_Value")

_parse = lru_cache(maxsize=2**14)(Instant.parse)


class _ParsedFiles:
    """Timeline files never change, so each is parsed once for as long as its table is open."""

    def __init__(self) -> None:
        self.by_entry: dict[Entry, dict[object, Any]] = {}
        self.last_published = "", b""


def remember_published(storage: Storage, path: str, content: bytes) -> None:
    """Spare this handle fetching the timeline file that it has just made. Reading from a disk costs nothing."""
    if storage.uploads_whole_files:
        storage.caches.of(_ParsedFiles).last_published = path, content


class InstantFiles:
    """`at_rest` saves a listing, for a caller that holds the lock or can bear a gap among the newest commits."""

    def __init__(self, storage: Storage, folder: str, at_rest: bool) -> None:
        self._storage, self._folder = storage, folder
        self.listed = files = self._list() if at_rest else self._list_whole()  # one for each state of each instant
        # A savepoint has the time of the commit that it saves.
        self._states = {(i.requested, i.state): entry for i, entry in files.items() if i.action != "savepoint"}
        cache = storage.caches.of(_ParsedFiles)
        earlier = cache.by_entry
        cache.by_entry = self._known = {entry: earlier.get(entry, {}) for entry in files.values()}

    def path(self, listed: Instant) -> str:
        return layout.join(self._folder, self.listed[listed].name)

    def has(self, requested: str, state: State) -> bool:
        return (requested, state) in self._states

    def is_unread(self, requested: str) -> bool:
        return self.has(requested, "completed") and not self._known[self._states[requested, "completed"]]

    def read(self, requested: str, state: State, parse: Callable[[bytes], _Value], keep: bool = False) -> _Value | None:
        """Return None if the file was not listed, or has gone since. With `keep`, `parse` runs only once."""
        if (entry := self._states.get((requested, state))) is None:
            return None
        if parse in self._known[entry]:
            return cast(_Value, self._known[entry][parse])
        with error_context(self._storage, path := layout.join(self._folder, entry.name)), suppress(FileNotFoundError):
            published, content = self._storage.caches.of(_ParsedFiles).last_published
            value = parse(content if (published, len(content)) == (path, entry.size) else self._storage.get(path))
            if keep:
                self._known[entry][parse] = value
            return value
        return None

    def _list_whole(self) -> dict[Instant, Entry]:
        """A listing takes time, so it may lack commits that came or were archived meanwhile. A second mends both."""
        first, second = self._list(), self._list()
        while True:
            last = max((instant.completed or "" for instant in first), default="")
            oldest = min((instant.requested for instant in second), default="")
            files = {instant: entry for instant, entry in first.items() if instant.requested >= oldest}
            if files.keys() == first.keys() or any(i.completed and i.action in WRITE_ACTIONS for i in files):
                return files | {instant: entry for instant, entry in second.items() if instant.last_time <= last}
            first, second = second, self._list()

    def _list(self) -> dict[Instant, Entry]:
        found = (entry for entry in self._storage.list(self._folder) if not entry.is_folder)
        return {instant: entry for entry in found if (instant := _parse(entry.name))}
