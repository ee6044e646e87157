"""How a write that lost a race tries again. Its input is staged once, so only routing and its files are redone."""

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
    """What one handle has learnt of other writers. After a lost race it takes turns, while there is a queue."""

    takes_turns: bool = False

    def run(self, committer: Committer, attempt: Callable[[], Instant]) -> Instant:
        if not self.takes_turns:
            with suppress(WriteConflictError):
                return attempt()
        lost = not self.takes_turns

        def in_turn() -> Instant:
            with committer.locked():
                self.takes_turns = lost or committer.waited
                return attempt()

        for _ in range(_ATTEMPTS_UNDER_THE_LOCK - 1):
            with suppress(WriteConflictError):
                return in_turn()
        return in_turn()
