"""This module finds the digest that goes with a timeline."""

import re
from contextlib import suppress

from lakewright.execution.lazy import lazy
from lakewright.format import layout
from lakewright.format.digest import Digest, digest_path
from lakewright.storage import Entry, Storage


class _DigestCache:
    """A digest never changes, so the latest is read once for as long as its table is open."""

    last: tuple[Entry, Digest] | None = None


class Digests:
    """`latest` is the last time on the timeline. A later digest may lack files that this timeline still needs."""

    def __init__(self, storage: Storage, latest: str) -> None:
        self._storage, self._latest = storage, latest

    @lazy
    def stored(self) -> dict[str, Entry]:
        found = ((re.fullmatch(r"(\d+)\.json\.gz", entry.name), entry) for entry in self._storage.list(layout.DIGESTS))
        return {match[1]: entry for match, entry in found if match}

    @lazy
    def usable(self) -> Digest | None:
        time = max((time for time in self.stored if time <= self._latest), default=None)
        if time is None:
            return None
        cache = self._storage.caches.of(_DigestCache)
        if (last := cache.last) and last[0] == self.stored[time]:
            return last[1]
        # If it is damaged, or a later one has just replaced it, the commits say the same more slowly.
        with suppress(FileNotFoundError, ValueError):
            digest = Digest.decode(self._storage.get(digest_path(time)))
            cache.last = self.stored[time], digest
            return digest
        return None
