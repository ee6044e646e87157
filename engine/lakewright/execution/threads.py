"""This module runs tasks on threads. Arrow and NumPy release the interpreter lock, so threads use every core."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import islice
from operator import call
from typing import TypeVar

from lakewright.execution.cluster import Cluster
from lakewright.execution.pools import default_workers, map_ahead, open_pool

_In = TypeVar("_In")
_Out = TypeVar("_Out")


@dataclass(frozen=True)
class Executor:
    """An executor has threads, and may have a cluster. `run`, `stream` and `interleave` always use the threads.

    Results come in a fixed order. When a call ends, by an error too, none of its tasks is still running.
    """

    workers: int = field(default_factory=default_workers)
    cluster: Cluster | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """A task on a cluster has one thread, since the worker's other threads run other tasks."""
        return Executor, (1,)

    def cluster_for(self, nbytes: int) -> Cluster | None:
        """Return the cluster, if there is one and work of this size is worth sending to it."""
        return self.cluster if self.cluster and nbytes >= max(1, self.cluster.min_size) else None

    def slots_for(self, size: Callable[[], int]) -> int:
        """Return how many tasks of some work can run at once. Its size is asked for only if there is a cluster."""
        cluster = self.cluster and self.cluster_for(size())
        return cluster.slots() if cluster else self.workers

    def split_bytes(self, nbytes: int) -> int:
        """Return the size of the splits for an input of this size. One that is read here is a single split."""
        return cluster.min_size if (cluster := self.cluster_for(nbytes)) else sys.maxsize

    def distribute(self, tasks: Iterable[Callable[[], _Out]], nbytes: int) -> Generator[_Out, None, None]:
        """Run picklable tasks that change nothing: on the cluster if they are worth it, or else here, one by one."""
        cluster = self.cluster_for(nbytes)
        return cluster.stream(tasks) if cluster else (task() for task in tasks)

    def run(self, tasks: Iterable[Callable[[], _Out]]) -> list[_Out]:
        """Run every task, and stop starting new ones at the first failure."""
        tasks = list(tasks)
        with open_pool(min(self.workers, len(tasks))) as pool:
            return list(pool.map(call, tasks))

    def stream(self, work: Callable[[_In], _Out], items: Iterable[_In]) -> Generator[_Out, None, None]:
        """Map lazily, holding only as many items as there are workers."""
        return map_ahead(work, items, self.workers)

    def interleave(self, streams: Iterable[Generator[_Out, None, None]]) -> Generator[_Out, None, None]:
        """Advance a few generators at once, each one item ahead of the caller. Their items are never None."""
        waiting, pool, caller = iter(streams), open_pool(self.workers), None
        opened: set[Generator[_Out, None, None]] = set()
        running: deque[tuple[Generator[_Out, None, None], Future[_Out | None]]] = deque()

        def advance(some: Iterable[Generator[_Out, None, None]]) -> None:
            for stream in some:
                opened.add(stream)
                running.append((stream, pool.submit(next, stream, None)))

        def end() -> None:
            pool.shutdown(cancel_futures=True)
            for stream in opened:
                stream.close()

        try:
            # With one to spare, no worker idles while the caller waits for another's item.
            advance(islice(waiting, self.workers + (self.workers > 1)))
            while running:
                stream, future = running.popleft()
                if (item := future.result()) is None:
                    opened.remove(stream)
                    advance(islice(waiting, 1))
                else:
                    advance([stream])
                    caller = threading.get_ident()
                    yield item
                    caller = None
        finally:
            if caller in (None, threading.get_ident()) or self.workers == 1 or sys.is_finalizing():
                end()
            else:  # the garbage collector may close it on any thread, even one that the workers wait for
                threading.Thread(target=end, name="lakewright").start()
