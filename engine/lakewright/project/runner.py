"""This module runs the ingestion of many tables in one process.

A table is served in turns, each of at most one commit, and goes to the back of the queue after each. A round of turns
takes what its sources had when the round began, and the next round starts one `commit_interval` after that.
"""

import heapq
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from datetime import timedelta

from lakewright.clock import Clock
from lakewright.errors import BusyError, ConfigError
from lakewright.ingest.loop import BatchResult, Ingestor
from lakewright.project.managed import ManagedTable
from lakewright.sources.registry import open_source
from lakewright.sources.source import SourceContext
from lakewright.text import get_logger

WORKERS = 4
# A turn that takes longer gives up its place, so that slow tables cannot occupy every worker.
SLOW_SECONDS = 2.0
_THREADS_PER_WORKER = 8
# While the process computes, rather than waits, still more turns would only add their memory.
_BUSY_THREADS_PER_WORKER, BUSY_CORES = 2, 0.4
# A small commit to a disk is nearly all Python. More threads would spend their time handing over its lock.
_SMALL_BATCH_ROWS, _MOST_SMALL_TURNS = 1000, 2
# Beyond these, a table lets go of its connections, and of what it has read of its timeline, between rounds.
MOST_TABLES_CONNECTED = 1024
_MOST_TABLES_CACHED_FOR_ONE_ROUND = 256

_PAUSED_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 300.0
_WAKE_SECONDS = 0.2

_log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class SourceFailure:
    """A source's round ended in an error. A continuous run tries it again, ever less often."""

    table: str
    source: str
    error: Exception


IngestEvent = BatchResult | SourceFailure


class _PausedError(Exception):
    """Raised instead of waiting for a window, which would hold a worker."""


def _refuse_to_wait(step: str) -> None:
    raise _PausedError(step)


@dataclass(slots=True)
class _SourceState:
    """This tracks how one source of a table is doing."""

    ingestor: Ingestor
    is_refreshed: bool = False
    failures: int = 0
    retry_at: float = float("-inf")


class _TableRunner:
    """This takes one table's turns. Only one thread has it at a time."""

    def __init__(
        self, managed: ManagedTable, context: SourceContext, is_continuous: bool, on_step: Callable[[str], None]
    ) -> None:
        self.name, self._managed = managed.config.name, managed
        self._is_continuous, self._on_step = is_continuous, on_step
        self._interval, sources = managed.config.commit_interval.total_seconds(), managed.config.sources.values()
        # Every source is made before any reads, so that one knows which others want its messages too.
        self._sources = [_SourceState(Ingestor(open_source(each, context), managed.sink)) for each in sources]
        self.round: deque[_SourceState] = deque()  # the sources that this round has yet to finish
        self._began = 0.0
        self.waiting_for: str | None = None  # what pauses the table
        self.is_small = False  # whether its last commit was a small one to a disk
        self.connects = any(source.kafka for source in sources)

    def due(self) -> float:
        if self.round:
            return time.monotonic() + (_PAUSED_SECONDS if self.waiting_for else 0)
        return max(time.monotonic(), self._began + self._interval)

    def take_turn(self, stays_open: bool, stays_cached: bool) -> IngestEvent | None:
        """Commit one batch at most, and begin a round if none is under way."""
        if not self.round:
            self._began = time.monotonic()
            self._managed.catalog.retry()
            self.round.extend(state for state in self._sources if state.retry_at <= self._began)
        try:
            while self.round:
                if event := self._serve(self.round[0]):
                    return event
        except _PausedError as pause:
            if str(pause) != self.waiting_for:
                self._on_step(f"{self.name}: {pause}")
            self.waiting_for = str(pause)
        finally:
            if not (self.round or stays_open):
                self.close()
            if not stays_cached:
                self._managed.sink.drop_caches()
        return None

    def close(self) -> None:
        for state in self._sources:
            try:
                state.ingestor.close()
            except Exception as error:
                _log.warning("A source of table %r was not closed: %s", self.name, type(error).__name__)

    def _serve(self, state: _SourceState) -> IngestEvent | None:
        ingestor = state.ingestor
        event: IngestEvent | None
        try:
            if self.waiting_for and self._managed.leases.paused_by():
                raise _PausedError(self.waiting_for)
            self.waiting_for = None
            event = self._commit(ingestor) if self._prefetch(state) else None
            state.failures = 0
        except _PausedError:
            ingestor.source.expect(None)
            raise
        except Exception as error:
            self.waiting_for = None
            event = SourceFailure(self.name, ingestor.source.name, error)
            state.retry_at = time.monotonic() + min(_LONGEST_BACKOFF_SECONDS, self._interval * (2**state.failures - 1))
            state.failures = min(state.failures + 1, 20)
        finally:
            ingestor.prefetched = None  # a batch that waits would hold its memory
        if isinstance(event, BatchResult):
            self.is_small = event.rows < _SMALL_BATCH_ROWS and not self._managed.sink.storage.has_round_trips
            self.round.rotate(-1)
        else:
            ingestor.source.expect(None)
            self.round.popleft().is_refreshed = False
        return event

    def _commit(self, ingestor: Ingestor) -> BatchResult | None:
        try:
            return next(self._managed.write("ingest", iter(ingestor.commit_next, None), _refuse_to_wait), None)
        except BusyError:
            # A pause by hand may last for days, which only a continuous run can wait out.
            if self._is_continuous and (holder := self._managed.leases.paused_by_hand()):
                raise _PausedError(f"Paused by {holder}") from None
            raise

    def _prefetch(self, state: _SourceState) -> bool:
        """Ask the source for a batch. That needs no lease, and is entered in the ledger only if it fails."""
        try:
            if not state.is_refreshed:
                state.is_refreshed = True
                state.ingestor.source.refresh()
            return state.ingestor.prefetch()
        except Exception:
            with self._managed.ledger.record("ingest", state.ingestor.source.name):
                raise


def _computing() -> Iterator[bool]:
    """Tell, at each `next`, whether the process has been computing, over the time that makes a turn slow."""
    since, used, is_busy = time.monotonic(), time.process_time(), False
    while True:
        if (passed := time.monotonic() - since) >= SLOW_SECONDS:
            is_busy = time.process_time() - used > BUSY_CORES * passed
            since, used = time.monotonic(), time.process_time()
        yield is_busy


def ingest_many(
    tables: Sequence[ManagedTable],
    continuous: bool,
    duration: timedelta | None,
    stop: threading.Event,
    workers: int,
    on_step: Callable[[str], None],
    patience: timedelta | None,
    clock: Clock,
) -> Generator[IngestEvent, None, None]:
    """Serve the tables side by side. However it ends, the turns under way are finished first, and no other begins."""
    if workers < 1:
        raise ConfigError("There must be at least one worker.")
    deadline = time.monotonic() + duration.total_seconds() if duration is not None else float("inf")
    last_wait = time.monotonic() + patience.total_seconds() if patience is not None else float("inf")
    context = SourceContext(clock)  # through it, the tables that name one topic share their reads
    runners = [_TableRunner(table, context, continuous, on_step) for table in tables if table.config.sources]
    connecting = [runner for runner in runners if runner.connects]
    kept_open = set(runners if continuous else ()).difference(connecting[MOST_TABLES_CONNECTED:])
    kept_cached = set(runners[: MOST_TABLES_CONNECTED if continuous else _MOST_TABLES_CACHED_FOR_ONE_ROUND])
    tickets = itertools.count()
    queue = [(0.0, next(tickets), runner) for runner in runners]
    running: dict[Future[IngestEvent | None], tuple[_TableRunner, float]] = {}
    computing = _computing()
    pool = ThreadPoolExecutor(workers * _THREADS_PER_WORKER, thread_name_prefix="lakewright-ingest")
    try:
        while True:
            now = time.monotonic()
            if stop.is_set() or now >= deadline:
                queue.clear()
            if not (queue or running):
                return
            is_computing = next(computing)
            most_threads = workers * (_BUSY_THREADS_PER_WORKER if is_computing else _THREADS_PER_WORKER)
            quick = [runner for runner, since in running.values() if now - since < SLOW_SECONDS]
            free = min(workers - len(quick), most_threads - len(running))
            while free > 0 and queue and queue[0][0] <= now:
                if is_computing and queue[0][2].is_small and sum(each.is_small for each in quick) >= _MOST_SMALL_TURNS:
                    free = 0
                    break
                runner, free = heapq.heappop(queue)[2], free - 1
                quick.append(runner)
                running[pool.submit(runner.take_turn, runner in kept_open, runner in kept_cached)] = runner, now
            pause = min(_WAKE_SECONDS, queue[0][0] - now) if queue and free > 0 else _WAKE_SECONDS
            if not running:
                time.sleep(pause)  # not `stop.wait`: a signal handler that sets it would deadlock on its lock
            for future in wait(running, pause, FIRST_COMPLETED).done:
                runner, _ = running.pop(future)
                if runner.waiting_for is not None and now >= last_wait:
                    on_step(f"{runner.name}: passed over, as it is still paused")
                elif continuous or runner.round:
                    heapq.heappush(queue, (runner.due(), next(tickets), runner))
                if event := future.result():
                    yield event
    finally:
        pool.shutdown()
        for runner in runners:
            runner.close()
