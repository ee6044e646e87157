"""Processes that share an object store, run one at a time in an order that a seed decides.

Each is a thread that gives way at every storage call. Time is virtual, so a pause of minutes costs nothing.
"""

import heapq
import itertools
import random
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa

import lakewright as lw
from lakewright.storage.base import Entry, Versioned
from lakewright.storage.lease import ObjectStore

EXPIRY_SECONDS = 6

_running = threading.local()


class Crashed(BaseException):
    pass


@dataclass(frozen=True)
class Faults:
    """The chance of each at one storage call."""

    crash: float = 0
    refusal: float = 0  # a 503
    lost_reply: float = 0
    late_request: float = 0  # the caller gets an error, and the write lands afterwards
    slowness: float = 0  # timers go on
    pause: float = 0  # timers stand still too
    skew_seconds: float = 0

    @classmethod
    def drawn(cls, rng):
        """Some kinds of fault, at their usual chances."""
        kinds = {"crash": 0.002, "refusal": 0.006, "lost_reply": 0.006, "late_request": 0.01, "slowness": 0.006}
        chances = {name: chance for name, chance in (kinds | {"pause": 0.012}).items() if rng.random() < 0.6}
        return cls(**chances, skew_seconds=rng.choice([0, 1, 3600]))


@contextmanager
def one_worker():
    """With one worker the engine starts no thread that calls storage, so a seed decides the order of all calls."""
    workers = pa.cpu_count()
    pa.set_cpu_count(1)
    try:
        yield
    finally:
        pa.set_cpu_count(workers)


class World:
    """`changed(process, path)` is called after every write or delete."""

    def __init__(self, seed, changed=lambda process, path: None):
        self.random = random.Random(seed)
        self.time = datetime(2026, 3, 1, tzinfo=UTC).timestamp()
        self.objects = {}
        self.trace = []
        self.failure = None
        self._changed = changed
        self._events, self._numbers = [], itertools.count()
        self._idle = threading.Event()
        self.in_event = False

    def at(self, time, event):
        """An event is a function, or a process to wake."""
        heapq.heappush(self._events, (time, next(self._numbers), event))

    def run(self):
        self._idle.clear()
        self.hand_over()
        self._idle.wait()
        if self.failure:
            raise self.failure

    def hand_over(self, process=None):
        """Run what is due, up to the next process. Return when `process` is that one."""
        while self._events:
            time, _, event = heapq.heappop(self._events)
            self.time = max(self.time, time)
            if isinstance(event, Process):
                if event is not process:
                    event.turn.release()
                    if process:
                        process.turn.acquire()
                return
            self.in_event = True
            event()
            self.in_event = False
        self._idle.set()

    def store(self, process, path, content):
        """None deletes."""
        if content is None and self.objects.pop(path, None) is None:
            return None
        version = str(self.random.getrandbits(64))
        if content is not None:
            self.objects[path] = (content, version, self.time)
        try:
            self._changed(process, path)
        except Exception as failure:
            self.failure = self.failure or failure
        return version


class Process(lw.Clock):
    """One process's clock, and the hazards of its calls. Without `start` it runs at once, in no time."""

    def __init__(self, world, name, faults=None):
        self.world, self.name, self.faults = world, name, faults or Faults()
        self.storage = SimulatedStore(self)
        self.turn = threading.Semaphore(0)
        self.crashed = False
        self.silenced = 0  # how often its timers were paused or refused
        self._skew = world.random.uniform(-1, 1) * self.faults.skew_seconds
        self._paused_until, self._thread = 0, None

    def start(self, work, delay=0):
        def live():
            self.turn.acquire()
            _running.process = self
            try:
                work(self)
            except Crashed:
                pass
            except BaseException as failure:
                self.world.failure = self.world.failure or failure
            self.crashed = True
            self.world.hand_over()

        self._thread = threading.Thread(target=live, daemon=True)
        self._thread.start()
        self.world.at(self.world.time + delay, self)

    def now(self):
        return datetime.fromtimestamp(self.world.time + self._skew, UTC)

    def elapsed(self):
        return self.world.time

    def new_id(self):
        return uuid.UUID(int=self.world.random.getrandbits(128))

    def sleep(self, seconds):
        if self._thread is None:
            self.world.time += seconds
        elif not self.world.in_event:
            self.world.at(self.world.time + seconds, self)
            self.world.hand_over(self)

    def pause(self, seconds):
        self.silenced += 1
        self._paused_until = self.world.time + seconds
        self.sleep(seconds)

    def every(self, seconds, action):
        running = [self._thread is not None]

        def tick():
            if any(running) and not self.crashed and not self.world.failure:
                if self.world.time >= self._paused_until:
                    action()
                self.world.at(self.world.time + seconds, tick)

        if any(running):
            self.world.at(self.world.time + seconds, tick)
        return running.clear

    def call(self, verb, path, effect, can_land_late=False):
        world, faults = self.world, self.faults
        if self._thread is None:
            return effect()
        # A mistake at the lock or on the timeline is the kind that loses data, so faults gather there.
        odds = 3 if verb in ("replace_if_match", "put_if_absent") or ".marker." in path else 1

        def happens(chance):
            return world.random.random() < chance * odds

        if not world.in_event:
            self.crashed = self.crashed or bool(world.failure) or happens(faults.crash)
            if self.crashed:
                raise Crashed
            if happens(faults.pause):
                self.pause(world.random.uniform(0.5, 3) * EXPIRY_SECONDS)
            self.sleep(
                world.random.uniform(0, 2 * EXPIRY_SECONDS)
                if happens(faults.slowness)
                else world.random.expovariate(50)
            )
        world.trace.append((self.name, verb, path))
        if happens(faults.refusal):
            self.silenced += verb == "touch"
            raise lw.StorageError("503 Slow Down")
        if can_land_late and happens(faults.late_request):
            world.at(world.time + world.random.uniform(0, 1), effect)
            raise lw.StorageError("The request timed out.")
        result = effect()
        if happens(faults.lost_reply):
            raise lw.StorageError("The connection was reset.")
        return result


def _store_of_the_running_process():
    return _running.process.storage


class SimulatedStore(ObjectStore):
    """An `ObjectStore`, as one process reaches it."""

    location = "s3://lake/table"

    def __init__(self, process):
        self._process, self._world, self._objects = process, process.world, process.world.objects

    def __reduce__(self):
        """A task reaches the store through the process that runs it."""
        return _store_of_the_running_process, ()

    def now(self):
        return self._world.time

    def make_folder(self, folder):
        pass

    remove_folder = make_folder

    def get(self, path):
        return self._process.call("get", path, lambda: self._content(path))

    def get_versioned(self, path):
        return self._process.call(
            "get", path, lambda: Versioned(*found[:2]) if (found := self._objects.get(path)) else None
        )

    def read_range(self, path, start, size):
        def read():
            return pa.py_buffer(self._content(path)[start : start + size])

        # As on S3, the rest of a small file comes with its first bytes.
        is_next = self._world.trace[-1:] == [(self._process.name, "read", path)]
        return read() if is_next else self._process.call("read", path, read)

    def list(self, folder):
        prefix = f"{folder}/" if folder else ""

        def page():
            entries = {}
            for path, (content, _, time) in self._objects.items():
                if path.startswith(prefix):
                    name, slash, _ = path[len(prefix) :].partition("/")
                    entries[name] = Entry(name, True, 0, 0) if slash else Entry(name, False, len(content), time)
            return [entries[name] for name in sorted(entries)]

        entries = self._process.call("list", folder, page)
        if folder.endswith("timeline") and entries and self._process.name == "reader":
            # Two pages, with others at work in between.
            first = entries[: self._world.random.randrange(len(entries)) + 1]
            self._process.sleep(self._world.random.uniform(0, 2))
            return first + [entry for entry in self._process.call("list", folder, page) if entry.name > first[-1].name]
        return entries

    @contextmanager
    def create(self, path):
        sink = pa.BufferOutputStream()
        yield sink
        content = sink.getvalue().to_pybytes()
        self._process.call("create", path, lambda: self._put(path, content), True)

    def touch(self, path, content=b""):
        self._process.call("touch", path, lambda: self._put(path, content))

    def put_if_absent(self, path, content):
        return self._process.call("put_if_absent", path, lambda: self._put_over(None, path, content) is not None, True)

    def replace_if_match(self, path, content, version):
        return self._process.call("replace_if_match", path, lambda: self._put_over(version, path, content), True)

    def delete(self, path):
        self._process.call("delete", path, lambda: self._put(path, None), True)

    def delete_folder(self, folder):
        doomed = self._process.call("list", folder, lambda: [p for p in self._objects if p.startswith(f"{folder}/")])
        if doomed:
            self._process.call("delete", folder, lambda: [self._put(path, None) for path in doomed])

    def _content(self, path):
        if path not in self._objects:
            raise FileNotFoundError(path)
        return self._objects[path][0]

    def _put(self, path, content):
        return self._world.store(self._process, path, content)

    def _put_over(self, version, path, content):
        return self._put(path, content) if self._objects.get(path, (None, None))[1] == version else None
