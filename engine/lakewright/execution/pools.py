"""This module makes pools of threads, and maps a stream on one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor as Pool
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import pyarrow as pa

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


def default_workers() -> int:
    return int(min(pa.cpu_count(), _MOST_WORKERS))


def open_pool(workers: int) -> Pool:
    return _Inline() if workers <= 1 else ThreadPoolExecutor(workers, thread_name_prefix="lakewright")


def map_ahead(work: Callable[[_In], _Out], items: Iterable[_In], workers: int) -> Generator[_Out, None, None]:
    """Map lazily and in order, holding only as many items as there are workers."""
    pool, running = open_pool(workers), deque[Future[_Out]]()
    try:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
