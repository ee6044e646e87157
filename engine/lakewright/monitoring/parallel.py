"""Many tables are probed at once. A probe that hangs is given up, and one that is only slow goes on."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from datetime import timedelta
from math import inf
from typing import Any, Generic, NamedTuple, TypeVar

_Result = TypeVar("_Result")

# A probe yields what it knows so far, and how long its next step may take.
Steps = Iterator[tuple[_Result, timedelta]]

# Most of a probe is spent waiting for storage or a broker.
_MAX_RUNNING = 8


class TimeLimits(NamedTuple):
    """No probe starts after `budget`, and none is waited for longer than `wait`.

    One that takes longer goes on, and a later call in this process finds it by its table's `key`.
    """

    budget: timedelta
    wait: timedelta
    key: Callable[[str], Hashable]


class _Probe(threading.Thread, Generic[_Result]):
    """A probe's thread is a daemon: a call that hangs cannot be stopped, and must not keep the process alive."""

    def __init__(self, steps: Steps[_Result], changes: queue.SimpleQueue[None]) -> None:
        super().__init__(name="lakewright-probe", daemon=True)
        self._steps, self._changes = steps, changes
        self.started_at = time.monotonic()
        self._publish(*next(steps))

    def run(self) -> None:
        try:
            for result, timeout in self._steps:
                self._publish(result, timeout)
        finally:
            self._publish(self.result, timedelta(0))

    def _publish(self, result: _Result, timeout: timedelta) -> None:
        self.result = result
        self.final_at = time.monotonic() + timeout.total_seconds()
        self._changes.put(None)


# Threads belong to the process, and each sensor tick opens the project anew, so slow probes are kept here.
_left_running: dict[Hashable, _Probe[Any]] = {}


def in_parallel(
    tables: Iterable[str], probe: Callable[[str], Steps[_Result]], limits: TimeLimits | None = None
) -> Iterator[tuple[str, _Result]]:
    """Yield each table with the last result that its probe gave in time. A probe's first step must not block."""
    last_start = time.monotonic() + limits.budget.total_seconds() if limits else inf
    wait = limits.wait.total_seconds() if limits else inf
    waiting, running, changes = deque(tables), dict[str, _Probe[_Result]](), queue.SimpleQueue[None]()
    while waiting or running:
        while waiting and len(running) < _MAX_RUNNING:
            table = waiting.popleft()
            if limits and (earlier := _left_running.pop(limits.key(table), None)):
                running[table] = earlier
            else:
                running[table] = _Probe(probe(table), changes)
                running[table].start()
        with suppress(queue.Empty):
            next_deadline = min(min(thread.final_at, thread.started_at + wait) for thread in running.values())
            changes.get(timeout=max(0, next_deadline - time.monotonic()))
        for table, thread in list(running.items()):
            if time.monotonic() >= thread.final_at:
                yield table, running.pop(table).result
            elif limits and time.monotonic() >= thread.started_at + wait:
                _left_running[limits.key(table)] = running.pop(table)
        if time.monotonic() >= last_start:
            waiting.clear()
