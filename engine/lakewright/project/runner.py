"""Many tables' ingestion in one process.

A table is served in turns, each of at most one commit, and goes to the back of the line after each. A round of turns
takes what its sources had when the round began, and the next round starts one `commit_interval` after that.
"""

import heapq
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta

from lakewright.errors import BusyError, ConfigError
from lakewright.ingest.batches import BatchResult, Ingestor
from lakewright.ingest.tables import kept_warm
from lakewright.project.managed import ManagedTable

WORKERS = 4
# A turn that takes longer gives up its place, so that slow tables cannot occupy every worker.
SLOW_SECONDS = 2.0
_THREADS_PER_WORKER = 8
# While the process computes, rather than waits, still more turns would only add their memory.
_BUSY_THREADS_PER_WORKER, BUSY_CORES = 2, 0.4
# Beyond these, a table lets go of its connections, and of what it has read of its timeline, between rounds.
MOST_TABLES_CONNECTED = 256

_PAUSED_SECONDS = 1.0
_LONGEST_BACKOFF_SECONDS = 300.0
_WAKE_SECONDS = 0.2

_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SourceFailure:
    """A source's round ended in an error. A continuous run tries it again, ever less often."""

    table: str
    source: str
    error: Exception


Outcome = BatchResult | SourceFailure


class _PausedError(Exception):
    """Raised instead of waiting for a window, which would hold a worker."""


def _refuse_to_wait(step: str) -> None:
    raise _PausedError(step)


@dataclass(slots=True)
class _Lane:
    """One source of a table."""

    intake: Ingestor
    is_fresh: bool = False
    failures: int = 0
    retry_at: float = float("-inf")


class _Feed:
    """One table. Only one thread has it at a time."""

    def __init__(self, managed: ManagedTable, is_continuous: bool, on_step: Callable[[str], None]) -> None:
        self.name, self.config = managed.config.name, managed.config
        self._managed = managed
        self._is_continuous = is_continuous
        self._on_step = on_step
        self._interval = managed.config.commit_interval.total_seconds()
        self._lanes: list[_Lane] = []
        self._round: deque[_Lane] = deque()
        self._began = 0.0
        self._waiting_for: str | None = None
        self.connects = any(source.kafka for source in managed.config.sources.values())

    @property
    def is_in_a_round(self) -> bool:
        return bool(self._round)

    @property
    def is_paused(self) -> bool:
        return self._waiting_for is not None

    @property
    def due(self) -> float:
        if self._round:
            return time.monotonic() + (_PAUSED_SECONDS if self._waiting_for else 0)
        return max(time.monotonic(), self._began + self._interval)

    def turn(self, stays_open: bool) -> Outcome | None:
        config = self._managed.config
        if not self._round:
            self._began = time.monotonic()
            self._managed.catalog.retry()
            self._lanes = self._lanes or [_Lane(Ingestor(config, source)) for source in config.sources.values()]
            self._round.extend(lane for lane in self._lanes if lane.retry_at <= self._began)
        try:
            while self._round:
                if outcome := self._serve(self._round[0]):
                    return outcome
        except _PausedError as pause:
            if str(pause) != self._waiting_for:
                self._on_step(f"{self.name}: {pause}")
            self._waiting_for = str(pause)
        finally:
            if not (self._round or stays_open):
                self.close()
        return None

    def close(self) -> None:
        for lane in self._lanes:
            try:
                lane.intake.close()
            except Exception as error:
                _log.warning("A source of table %r was not closed: %s", self.name, type(error).__name__)

    def _serve(self, lane: _Lane) -> Outcome | None:
        intake, name = lane.intake, lane.intake.source.name
        outcome: Outcome | None = None
        try:
            if self._waiting_for and self._managed.leases.paused_by():
                raise _PausedError(self._waiting_for)
            self._waiting_for = None
            if not lane.is_fresh:
                lane.is_fresh = True
                self._look(name, intake.source.refresh)
            if self._look(name, intake.has_input):
                outcome = self._commit(intake)
            lane.failures = 0
        except _PausedError:
            intake.drop_offer()
            raise
        except Exception as error:
            self._waiting_for = None
            intake.drop_offer()
            outcome = SourceFailure(self.name, name, error)
            lane.retry_at = time.monotonic() + min(_LONGEST_BACKOFF_SECONDS, self._interval * (2**lane.failures - 1))
            lane.failures = min(lane.failures + 1, 20)
        if isinstance(outcome, BatchResult):
            self._round.rotate(-1)
        else:
            self._round.popleft().is_fresh = False
        return outcome

    def _commit(self, intake: Ingestor) -> BatchResult | None:
        try:
            return next(self._managed.write("ingest", iter(intake.commit_next, None), _refuse_to_wait), None)
        except BusyError:
            # A pause by hand may last for days, which only a continuous run can wait out.
            if self._is_continuous and (holder := self._managed.leases.held_by()):
                raise _PausedError(f"Paused by {holder}") from None
            raise

    def _look(self, source: str, ask: Callable[[], object]) -> object:
        """With no lease, and in the ledger only if it fails."""
        try:
            return ask()
        except Exception:
            with self._managed.ledger.record("ingest", source):
                raise


class _Load:
    """Whether the process has been computing, over the time that makes a turn slow."""

    def __init__(self) -> None:
        self._since, self._used, self._is_busy = time.monotonic(), time.process_time(), False

    def is_busy(self) -> bool:
        if (passed := time.monotonic() - self._since) >= SLOW_SECONDS:
            self._is_busy = time.process_time() - self._used > BUSY_CORES * passed
            self._since, self._used = time.monotonic(), time.process_time()
        return self._is_busy


def ingest_many(
    tables: Sequence[ManagedTable],
    continuous: bool,
    duration: timedelta | None,
    stop: threading.Event,
    workers: int,
    on_step: Callable[[str], None],
    patience: timedelta | None,
) -> Generator[Outcome, None, None]:
    """However it ends, the turns under way are finished first, and no other begins."""
    if workers < 1:
        raise ConfigError("There must be at least one worker.")
    deadline = time.monotonic() + duration.total_seconds() if duration is not None else float("inf")
    last_wait = time.monotonic() + patience.total_seconds() if patience is not None else float("inf")
    feeds = [_Feed(table, continuous, on_step) for table in tables if table.config.sources]
    kept_open = set(feeds if continuous else ()) - set(
        [feed for feed in feeds if feed.connects][MOST_TABLES_CONNECTED:]
    )
    tickets = itertools.count()
    line = [(0.0, next(tickets), feed) for feed in feeds]
    running: dict[Future[Outcome | None], tuple[_Feed, float]] = {}
    load = _Load()
    pool = ThreadPoolExecutor(workers * _THREADS_PER_WORKER, thread_name_prefix="lakewright-ingest")
    warmth = ExitStack()
    try:
        warmth.enter_context(kept_warm([feed.config for feed in feeds[:MOST_TABLES_CONNECTED]]))
        while True:
            now = time.monotonic()
            if stop.is_set() or now >= deadline:
                line.clear()
            if not (line or running):
                return
            free = workers - sum(now - since < SLOW_SECONDS for _, since in running.values())
            most_threads = workers * (_BUSY_THREADS_PER_WORKER if load.is_busy() else _THREADS_PER_WORKER)
            free = min(free, most_threads - len(running))
            while free > 0 and line and line[0][0] <= now:
                feed, free = heapq.heappop(line)[2], free - 1
                running[pool.submit(feed.turn, feed in kept_open)] = feed, now
            pause = min(_WAKE_SECONDS, line[0][0] - now) if line and free > 0 else _WAKE_SECONDS
            if not running:
                time.sleep(pause)  # not `stop.wait`: a signal handler that sets it would deadlock on its lock
            for future in wait(running, pause, FIRST_COMPLETED).done:
                feed, _ = running.pop(future)
                if feed.is_paused and now >= last_wait:
                    on_step(f"{feed.name}: passed over, as it is still paused")
                elif continuous or feed.is_in_a_round:
                    heapq.heappush(line, (feed.due, next(tickets), feed))
                if outcome := future.result():
                    yield outcome
    finally:
        pool.shutdown()
        warmth.close()
        for feed in feeds:
            feed.close()
