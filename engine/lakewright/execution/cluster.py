"""A cluster runs tasks on other machines."""

from collections.abc import Callable, Generator, Iterable
from typing import Protocol, TypeVar

_Out = TypeVar("_Out")


class Cluster(Protocol):
    """A task is pickled, and may be run several times: at once, or after its result was given, or its call ended."""

    @property
    def min_size(self) -> int:
        """Fewer bytes than this are not worth the trip."""

    def slots(self) -> int:
        """Return how many tasks can run at once."""

    def stream(self, tasks: Iterable[Callable[[], _Out]]) -> Generator[_Out, None, None]:
        """Yield one result for each task, in order. An error is raised in its task's turn."""
