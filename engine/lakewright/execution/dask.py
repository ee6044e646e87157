"""This module runs tasks on Dask distributed."""

import asyncio
import gc
import os
import pickle
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from itertools import islice
from typing import Any, TypeVar

from lakewright.config.executor import ExecutorConfig
from lakewright.errors import ClusterError, ConfigError, LakewrightError

_Out = TypeVar("_Out")

_POLL_SECONDS = 1.0

_clients: dict[tuple[int, str], Any] = {}
_connecting = threading.Lock()


@cache
def _version() -> str:
    return metadata.version("lakewright")


@cache
def _guard_the_profiler() -> None:
    """Python 3.11 deadlocks if it collects garbage inside `sys._current_frames`, which a worker calls every 10 ms."""
    if sys.version_info >= (3, 12):
        return
    current_frames, turn = sys._current_frames, threading.Lock()

    def without_collecting() -> dict[int, Any]:
        with turn:
            collects = gc.isenabled()
            gc.disable()
            try:
                return current_frames()
            finally:
                if collects:
                    gc.enable()

    sys._current_frames = without_collecting


@dataclass(frozen=True)
class PickledTask:
    """This hides a task from Dask, which logs its `repr`. The content may hold storage options."""

    version: str
    content: bytes = field(repr=False)


def lakewright_task(pickled: PickledTask) -> bytes:
    """Run a task on a worker. An error comes back as a result, or Dask would log it with the values that it quotes."""
    _guard_the_profiler()
    try:
        if pickled.version != _version():
            raise ClusterError(
                f"A Dask worker has lakewright {_version()}, and this process has {pickled.version}. "
                "Install the same version on both, then run this again."
            )
        return pickle.dumps((pickle.loads(pickled.content)(), None))
    except Exception as error:
        if not isinstance(error, LakewrightError):
            error.add_note(f"On a Dask worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
        try:
            pickle.loads(reply := pickle.dumps((None, error)))
        except Exception:
            return pickle.dumps((None, ClusterError(f"A task failed on a Dask worker: {error!r}")))
        return reply


@dataclass(frozen=True)
class DaskCluster:
    """This `Cluster` connects when first used. A process has one connection to each scheduler."""

    config: ExecutorConfig

    @property
    def min_size(self) -> int:
        return self.config.min_size

    def slots(self) -> int:
        deadline = time.monotonic() + self._timeout
        while not (count := self._threads(self._client())):
            if time.monotonic() > deadline:
                raise self._no_workers()
            time.sleep(0.1)
        return count

    def stream(self, tasks: Iterable[Callable[[], _Out]]) -> Generator[_Out, None, None]:
        slots, client, waiting = self.slots(), self._client(), iter(tasks)
        unsent: deque[Callable[[], _Out]] = deque()
        in_order: deque[Future[bytes]] = deque()
        running: set[Future[bytes]] = set()
        had_workers = asked = time.monotonic()
        try:
            while True:
                while True:
                    unsent += islice(waiting, max(0, slots + 1 - len(unsent)))
                    # One waits behind each that runs, so that no worker idles while its result travels. But Dask
                    # gives a task its worker at once, so the last ones are kept for whichever is free first.
                    if not unsent or len(running) >= max(slots, 1) * (2 if len(unsent) > slots else 1):
                        break
                    in_order.append(self._submit(client, unsent.popleft()))
                    running.add(in_order[-1])
                if not in_order:
                    return
                running = wait(running, _POLL_SECONDS, FIRST_COMPLETED).not_done
                while in_order and in_order[0] not in running:
                    yield self._result(in_order.popleft())
                if running and time.monotonic() - asked >= _POLL_SECONDS:
                    slots, asked = self._threads(client), time.monotonic()
                    had_workers = asked if slots else had_workers
                    if asked - had_workers > self._timeout:
                        raise self._no_workers()
        finally:
            for future in running:
                future.cancel()

    @property
    def _timeout(self) -> float:
        return self.config.timeout.total_seconds()

    def _client(self) -> Any:
        try:
            from distributed import Client  # slow to import, and an extra
        except ImportError:
            raise ConfigError(
                "`executor: {dask: ...}` needs Dask. Install it with: pip install 'lakewright[dask]'"
            ) from None
        key = os.getpid(), self.config.dask
        with _connecting:
            if (client := _clients.get(key)) is None or client.status != "running":
                if client := _clients.pop(key, None):
                    with suppress(Exception):  # it has lost its scheduler, and may still be looking for it
                        client.close(timeout=1)
                with self._reaching_the_scheduler():
                    client = Client(self.config.dask, timeout=self._timeout, set_as_default=False)  # type: ignore[no-untyped-call]
                _clients[key] = client
        return client

    def _threads(self, client: Any) -> int:
        """Dask pauses a worker that is short of memory. It starts no task, but goes on with one that it has begun."""
        with self._reaching_the_scheduler():
            if running := sum(client.sync(client.scheduler.ncores_running, callback_timeout=self._timeout).values()):
                return int(running)
            workers = client.sync(client.scheduler.identity, callback_timeout=self._timeout)["workers"].values()
            return sum(each["metrics"].get("task_counts", {}).get("executing", 0) for each in workers)

    def _submit(self, client: Any, task: Callable[[], object]) -> Future[bytes]:
        import cloudpickle

        try:
            pickled = PickledTask(_version(), cloudpickle.dumps(task))
        except (pickle.PicklingError, TypeError) as error:
            raise ConfigError(
                f"A task cannot be sent to Dask: {error}. The storage and its options must be such as pickle takes."
            ) from None
        with self._reaching_the_scheduler():
            submitted = client.submit(lakewright_task, pickled, pure=False)  # a random key, and no hash of the content

        # Not through Dask's own executor, whose `cancel` waits for a scheduler that may be gone.
        async def outcome() -> Any:
            try:
                return await submitted
            finally:
                submitted.release()

        return asyncio.run_coroutine_threadsafe(outcome(), client.loop.asyncio_loop)

    def _result(self, future: Future[bytes]) -> Any:
        if future.cancelled() or isinstance(future.exception(), CancelledError):
            raise ClusterError(
                f"The Dask scheduler at {self.config.dask} went away, or dropped a task. Run this again once it is up."
            )
        if failure := future.exception():
            is_killed = type(failure).__name__ == "KilledWorker"
            raise ClusterError(
                f"Several workers of {self.config.dask} died on one task. Give each of their threads more memory, or "
                "lower `memory_budget`, then run this again."
                if is_killed
                else f"The Dask cluster at {self.config.dask} could not run a task ({type(failure).__name__}). Check "
                f"its logs, and that its scheduler and workers have lakewright {_version()} and this process's Dask."
            ) from failure
        result, error = pickle.loads(future.result())
        if error:
            raise error
        return result

    @contextmanager
    def _reaching_the_scheduler(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ClusterError(
                f"The Dask scheduler at {self.config.dask} cannot be reached ({type(error).__name__}). Check the "
                "address, that it runs, and for tls:// the certificates in Dask's `distributed.comm.tls` settings."
            ) from None

    def _no_workers(self) -> ClusterError:
        return ClusterError(
            f"The Dask cluster at {self.config.dask} has had no worker for {self._timeout:g} s, or only such as are "
            "paused for lack of memory. Start one, raise their `--memory-limit` or raise the executor's `timeout`, "
            "then run this again."
        )
