"""A write that lost a race tries again. Its input is staged once, so only tagging and its files are redone."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from lakewright.commit.committer import Committer
from lakewright.errors import WriteConflictError
from lakewright.format.instants import Instant

# Holding the lock, a write loses only if it stands still until the lock expires.
_ATTEMPTS_UNDER_THE_LOCK = 4


@dataclass
class Contention:
    """After a lost race, a handle holds the lock for the whole of each write, as long as others queue for it."""

    holds_the_lock: bool = False

    def run(self, committer: Committer, attempt: Callable[[], Instant]) -> Instant:
        if not self.holds_the_lock:
            with suppress(WriteConflictError):
                return attempt()
        lost = not self.holds_the_lock

        def under_the_lock() -> Instant:
            with committer.locked():
                self.holds_the_lock = lost or committer.waited
                return attempt()

        for _ in range(_ATTEMPTS_UNDER_THE_LOCK - 1):
            with suppress(WriteConflictError):
                return under_the_lock()
        return under_the_lock()
