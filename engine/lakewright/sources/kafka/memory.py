"""Shares out memory for batches among the topics that one process reads at a time. Nobody waits for it."""

import threading
import weakref
from dataclasses import dataclass

# These count in full batches. The least that a read gets still lets every topic move on.
_TOTAL, _LEAST = 1.5, 1 / 64


@dataclass(eq=False)
class Reservation:
    """A fraction of a full batch, held for as long as anything refers to it. Its holder lowers it to what it used."""

    fraction: float


class BatchMemory:
    def __init__(self) -> None:
        self._reservations: weakref.WeakSet[Reservation] = weakref.WeakSet()
        self._guard = threading.Lock()

    def reserve(self) -> Reservation:
        """Reserve a whole batch while no other is held, and otherwise a part of what is left."""
        with self._guard:
            left = _TOTAL - sum(reservation.fraction for reservation in self._reservations)
            self._reservations.add(reservation := Reservation(max(_LEAST, left / _TOTAL)))
        return reservation
