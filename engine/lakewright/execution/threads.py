"""Runs tasks on threads. Arrow and NumPy release the interpreter lock, so threads use every core."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor as Pool
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

import pyarrow as pa

from lakewright.execution.cluster import Cluster

_In = TypeVar("_In")
_Out = TypeVar("_Out")

# Each worker holds a file slice's changes in memory, so a large machine must not multiply that freely.
_MOST_WORKERS = 8


class _Inline(Pool):
    """One worker needs no thread, and the order of its calls is then the same on every run."""

    def submit(self, work: Callable[..., _Out], /, *arguments: Any, **named: Any) -> Future[_Out]:
        future: Future[_Out] = Future()
        future.set_result(work(*arguments, **named))
        return future


@dataclass(frozen=True)
class Executor:
    """Results come in a fixed order. When a call ends, by an error too, none of its tasks is still running."""

    workers: int = field(default_factory=lambda: min(pa.cpu_count(), _MOST_WORKERS))
    cluster: Cluster | None = None  # for the callers whose tasks pickle; the methods below always use threads

    def ships(self, nbytes: int) -> bool:
        """Whether work of this size goes to the cluster."""
        return self.cluster is not None and nbytes >= self.cluster.min_size

    def slots_for(self, nbytes: int) -> int:
        return self.cluster.slots() if self.cluster and nbytes and self.ships(nbytes) else self.workers

    def run(self, tasks: Iterable[Callable[[], _Out]]) -> list[_Out]:
        """Run every task, and stop starting new ones at the first failure."""
        tasks = list(tasks)
        with _ending(self._pool(len(tasks))) as pool:
            return list(pool.map(lambda task: task(), tasks))

    def stream(self, work: Callable[[_In], _Out], items: Iterable[_In]) -> Generator[_Out, None, None]:
        """Map lazily, holding only as many items as there are workers."""
        with _ending(self._pool()) as pool:
            running: deque[Future[_Out]] = deque()
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) > self.workers:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def interleave(self, streams: Iterable[Generator[_Out, None, None]]) -> Generator[_Out, None, None]:
        """Advance a few generators at once, each one item ahead of the caller. Their items are never None."""
        waiting, pool, caller = iter(streams), self._pool(), None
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

    def _pool(self, tasks: int = sys.maxsize) -> Pool:
        is_inline = min(self.workers, tasks) <= 1
        return _Inline() if is_inline else ThreadPoolExecutor(self.workers, thread_name_prefix="lakewright")


@contextmanager
def _ending(pool: Pool) -> Iterator[Pool]:
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
