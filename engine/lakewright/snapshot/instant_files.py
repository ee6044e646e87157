"""This module lists the files of a table's active timeline, and remembers what has been read of them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

from lakewright.execution.lazy import lazy
from lakewright.format import layout
from lakewright.format.instants import WRITE_ACTIONS, Instant, State
from lakewright.storage import Entry, Storage
from lakewright.storage.committed import error_context

_Value = TypeVar("_Value")


class _File:
    """Every listing that finds a timeline file unchanged shares this, with what has been parsed of it."""

    __slots__ = ("entry", "instant", "key", "parsed")

    def __init__(self, entry: Entry, instant: Instant) -> None:
        self.entry, self.instant, self.key = entry, instant, (instant.requested, instant.state)
        self.parsed: dict[object, Any] | None = None


class _ParsedFiles:
    """Timeline files never change, so each is parsed once for as long as its table is open."""

    def __init__(self) -> None:
        self.listed: dict[Entry, _File] = {}
        self.last_published = "", b""


def remember_published(storage: Storage, path: str, content: bytes) -> None:
    """Spare this handle fetching the timeline file that it has just made. Reading from a disk costs nothing."""
    if storage.uploads_whole_files:
        storage.caches.of(_ParsedFiles).last_published = path, content


class InstantFiles:
    """`at_rest` saves a listing, for a caller that holds the lock or can bear a gap among the newest commits."""

    def __init__(self, storage: Storage, folder: str, at_rest: bool) -> None:
        self._storage, self._folder = storage, folder
        self._cache = storage.caches.of(_ParsedFiles)
        self._files = self._list() if at_rest else self._list_whole()  # one for each state of each instant
        # A savepoint has the time of the commit that it saves.
        self._states = {file.key: file for file in self._files if file.instant.action != "savepoint"}

    @property
    def instants(self) -> list[Instant]:
        return [file.instant for file in self._files]

    @lazy
    def listed(self) -> dict[Instant, Entry]:
        return {file.instant: file.entry for file in self._files}

    def includes(self, earlier: "InstantFiles") -> bool:
        return {file.entry.name for file in self._files}.issuperset([file.entry.name for file in earlier._files])

    def path(self, listed: Instant) -> str:
        return layout.join(self._folder, self.listed[listed].name)

    def has(self, requested: str, state: State) -> bool:
        return (requested, state) in self._states

    def is_unread(self, requested: str) -> bool:
        return self.has(requested, "completed") and not self._states[requested, "completed"].parsed

    def read(self, requested: str, state: State, parse: Callable[[bytes], _Value], keep: bool = False) -> _Value | None:
        """Return None if the file was not listed, or has gone since. With `keep`, `parse` runs only once."""
        if (file := self._states.get((requested, state))) is None:
            return None
        if file.parsed and parse in file.parsed:
            return cast(_Value, file.parsed[parse])
        path, (published, content) = layout.join(self._folder, file.entry.name), self._cache.last_published
        with error_context(self._storage, path), suppress(FileNotFoundError):
            value = parse(content if (published, len(content)) == (path, file.entry.size) else self._storage.get(path))
            if keep:
                file.parsed = {**(file.parsed or {}), parse: value}
            return value
        return None

    def _list_whole(self) -> list[_File]:
        """A listing takes time, so it may lack commits that came or were archived meanwhile. A second mends both."""
        first, second = self._list(), self._list()
        while True:
            last = max((file.instant.completed or "" for file in first), default="")
            oldest = min((file.instant.requested for file in second), default="")
            kept = [file for file in first if file.instant.requested >= oldest]
            if len(kept) == len(first) or any(f.instant.completed and f.instant.action in WRITE_ACTIONS for f in kept):
                later = (file for file in second if file.instant.last_time <= last)
                return list({file.entry.name: file for file in (*kept, *later)}.values())
            first, second = second, self._list()

    def _list(self) -> list[_File]:
        earlier, files = self._cache.listed, []
        for entry in self._storage.list(self._folder):
            if file := earlier.get(entry):
                files.append(file)
            elif not entry.is_folder and (instant := Instant.parse(entry.name)):
                files.append(_File(entry, instant))
        self._cache.listed = {file.entry: file for file in files}
        return files
