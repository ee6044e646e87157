"""Shares out memory for batches among the topics that one process reads at a time. Nobody waits for it."""

import threading
import weakref
from dataclasses import dataclass

# In full batches. A share is a whole one while no other is taken, and the least still lets every topic move on.
_TOTAL, _LEAST = 1.5, 1 / 64


@dataclass(eq=False)
class Share:
    """A part of a full batch, which is taken for as long as anything refers to this. Lower it to what was used."""

    part: float


_taken: weakref.WeakSet[Share] = weakref.WeakSet()
_guard = threading.Lock()


def take_share() -> Share:
    with _guard:
        left = _TOTAL - sum(share.part for share in _taken)
        _taken.add(share := Share(max(_LEAST, left / _TOTAL)))
    return share
