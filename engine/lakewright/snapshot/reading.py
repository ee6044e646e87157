"""A reading is one look at a table's properties and timeline, which several steps before a write can share."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from lakewright.clock import Clock
from lakewright.format.properties import TableProperties
from lakewright.snapshot.timeline import Timeline
from lakewright.storage import Storage


@dataclass
class Reading:
    """Each part is filled in when it is first wanted. The timeline is listed once, so it may lack a new commit."""

    storage: Storage
    began: float  # by `Clock.elapsed`
    last_release: object  # of the table's lock by this handle, before anything was read
    properties: TableProperties | None = None
    timeline: Timeline | None = None

    @classmethod
    def begin(cls, storage: Storage, clock: Clock) -> Self:
        return cls(storage, clock.elapsed(), storage.last_release())


_shared: ContextVar[Reading | None] = ContextVar("shared reading", default=None)


@contextmanager
def sharing_one_reading(storage: Storage, clock: Clock) -> Iterator[None]:
    """Have this thread read the table only once, until the block ends or the thread takes the table's lock."""
    token = _shared.set(Reading.begin(storage, clock))
    try:
        yield
    finally:
        _shared.reset(token)


def shared_reading(storage: Storage) -> Reading | None:
    reading = _shared.get()
    return reading if reading and reading.storage is storage else None


def stop_sharing() -> None:
    _shared.set(None)
