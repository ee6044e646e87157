"""A task runner is the one way in which a write's steps run, on threads or on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import call
from typing import Protocol, TypeVar

from lakewright.execution.spool import Spool
from lakewright.execution.threads import Executor

_Out = TypeVar("_Out")


class TaskRunner(Protocol):
    """Its tasks pickle, and write to nothing but `spill`. Such a task is safe to run twice."""

    @property
    def spill(self) -> Spool:
        """Tasks hand rows to each other through this store."""

    @property
    def min_task_bytes(self) -> int:
        """A task on fewer rows than this costs more to start than to run."""

    def fan_out(self) -> int:
        """Return into how many tasks to cut work that uses threads by itself."""

    def stream(self, tasks: Iterable[Callable[[], _Out]]) -> Iterator[_Out]:
        """Yield each task's result, in order."""


@dataclass(frozen=True)
class ThreadRunner:
    executor: Executor
    spill: Spool
    min_task_bytes: int = 0

    def fan_out(self) -> int:
        return 1

    def stream(self, tasks: Iterable[Callable[[], _Out]]) -> Iterator[_Out]:
        return self.executor.stream(call, tasks)
