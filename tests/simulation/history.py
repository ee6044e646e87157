"""One seeded history of writers, services and a reader on a table, judged against a dictionary after every step."""

import random
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import pyarrow as pa

import lakewright as lw
from lakewright.format import layout, records
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import Instant
from lakewright.snapshot.snapshot import Snapshot
from tests.simulation.world import EXPIRY_SECONDS, Faults, Process, World

SCHEMA = pa.schema({"id": pa.int64(), "seq": pa.int64(), "region": pa.string(), "n": pa.int64(), "gone": pa.bool_()})
RULES = {
    "event_time": {"ordering": "seq"},
    "commit_time": {},
    "partial": {"merge": "partial", "strategies": {"n": "increment"}},
}
NON_BLOCKING = {"type": "merge_on_read", "buckets": 1, "concurrency": "non_blocking"}
LAYOUTS = [
    {"type": "copy_on_write"},
    {"type": "merge_on_read"},
    {"type": "merge_on_read", "small_file_limit": 0},
    {"type": "merge_on_read", "buckets": 1},
    NON_BLOCKING,
]


@dataclass
class Write:
    """`refused` says that its caller was told that nothing was written."""

    process: Process
    rows: list
    move: lw.CheckpointMove | None
    landed: bool = False
    refused: bool = False
    over: bool = False


class Model:
    def __init__(self, rule, by_partition):
        self._rule, self._by_partition = rule, by_partition
        self._latest = {}

    def apply(self, rows, requested):
        for row in rows:
            key = (row["id"], row["region"] if self._by_partition else None)
            rank = (row["seq"] if self._rule == "event_time" else 0, requested)
            stored_rank, stored = self._latest.get(key, ((-1, ""), None))
            live = stored is not None and not stored["gone"]
            if rank < stored_rank or (row["gone"] and not live and self._rule != "event_time"):
                continue
            self._latest[key] = (rank, row | {"n": row["n"] + stored["n"]} if live and self._rule == "partial" else row)

    def rows(self):
        return sorted(tuple(row.values()) for _, row in self._latest.values() if not row["gone"])


@cache
def _prepared(layout_number, rule, commits):
    """The objects of a table that is empty, or has something to compact and clean; and its commits."""
    process = Process(World(0), "creator")
    contract = {"key": "id", "partition_by": "region", "delete_marker": "gone", **LAYOUTS[layout_number], **RULES[rule]}
    table = lw.Table.create(process.storage, SCHEMA, clock=process, **contract)
    rows = [{"id": id, "seq": 0, "region": "eu", "n": 1, "gone": False} for id in range(2)]
    made = [(rows, table.upsert(pa.Table.from_pylist(rows, SCHEMA)).requested) for _ in range(commits)]
    return process.world.objects, made


class History:
    def __init__(self, seed):
        self._random = rng = random.Random(seed)
        self.world = World(seed, self._changed)
        layout_number = rng.randrange(len(LAYOUTS))
        settings = LAYOUTS[layout_number]
        rule = rng.choice(list(RULES)[: 2 if settings is NON_BLOCKING else 3])
        self._model = Model(rule, "buckets" in settings)
        objects, commits = _prepared(layout_number, rule, rng.choice([0, 2, 2]))
        self.world.objects.update(objects)
        for rows, requested in commits:
            self._model.apply(rows, requested)
        self._states, self._offsets, self._cleanings = [self._model.rows()], 0, 0
        self._writing, self._write_of, self._live_files, self._times = {}, {}, set(), [("", "")]
        self._judge = Process(self.world, "judge")

    def play(self):
        rng = self._random
        kinds = {"crash": 0.002, "refusal": 0.006, "lost_reply": 0.006, "late_request": 0.01, "slowness": 0.006}
        chances = {name: chance for name, chance in (kinds | {"pause": 0.012}).items() if rng.random() < 0.6}
        faults = Faults(**chances, skew_seconds=rng.choice([0, 1, 3600]))
        plans = [("writer 1", self._write), ("writer 2", self._write)]
        others = [("writer 3", self._write), ("services 1", self._maintain), ("services 2", self._maintain)]
        with self._one_worker():
            self._table = self._open(self._judge)
            for name, work in plans + rng.sample([*others, ("reader", self._read)], rng.choice([2, 3])):
                delay = (
                    rng.choice([0, 1])
                    if name.startswith("writer")
                    else rng.uniform(0, 3 * EXPIRY_SECONDS) / rng.choice([1, 5])
                )
                Process(self.world, name, faults).start(work, delay * rng.random())
            self.world.run()
            self._recover()
        return self.world.trace

    def _write(self, process):
        rng, table = self._random, None
        for _ in range(rng.choice([1, 2])):
            rows = [
                {
                    "id": id,
                    "seq": rng.randrange(3),
                    "region": rng.choice(["eu", "eu", "eu", "us"]),
                    "n": rng.randrange(1, 1000),
                    "gone": rng.random() < 0.2,
                }
                for id in rng.sample(range(4), rng.choice([1, 2, 3]))
            ]
            # Every writer that takes from the shared source begins where it last stood.
            start = str(self._offsets) if self._offsets else None
            move = lw.CheckpointMove("shared", start, str(self._offsets + 1)) if rng.random() < 0.25 else None
            self._writing[process] = write = Write(process, rows, move)
            try:
                table = table or self._open(process)
                table.upsert(pa.Table.from_pylist(rows, SCHEMA), checkpoint=move)
                assert write.landed, "an acknowledged write is not on the timeline"
            except (lw.StorageError, lw.CheckpointConflictError):
                write.refused = True
            except lw.RetryableError:
                write.refused = True
                assert process.silenced or process.faults.refusal, "a writer starved"
            except lw.CommitUnknownError:
                pass
            assert not (write.landed and write.refused), "a write that was reported as failed is visible"
            write.over = True

    def _maintain(self, process):
        for service in self._random.choices(["compact", "compact", "clean"], k=2):
            cleanings = self._cleanings
            with suppress(lw.StorageError, lw.RetryableError, lw.CommitUnknownError), self._unless_cleaned(cleanings):
                maintenance = self._open(process).maintenance
                maintenance.compact() if service == "compact" else maintenance.clean(retain_commits=1)
            process.sleep(self._random.uniform(0, EXPIRY_SECONDS))

    def _read(self, process):
        first = len(self._states) - 1
        with suppress(lw.StorageError), self._unless_cleaned(self._cleanings):
            assert _rows(self._open(process)) in self._states[first:], "a read is not of one whole commit"

    @contextmanager
    def _unless_cleaned(self, cleanings):
        """One commit is retained, so a slow read may lose its files. It must then fail, and say so."""
        try:
            yield
        except lw.CorruptTableError as error:
            if self._cleanings == cleanings or "cleaning" not in str(error):
                raise

    def _recover(self):
        """With the faults over, the next run of each service leaves nothing pending."""
        self.world.time += 3600
        maintenance = self._table.maintenance
        lock = self._judge.storage.table_lock(self._judge, timedelta(seconds=EXPIRY_SECONDS))
        assert lock.acquire(60), "a dead process keeps the lock"
        lock.release()
        if pending := {each.action for each in self._table.history() if each.state != "completed"}:
            if "compaction" in pending:
                maintenance.compact()
            maintenance.clean(retain_commits=1)
        assert {each.state for each in self._table.history()} <= {"completed"}, "an instant stays pending"
        assert self._table.checkpoints() == ({"shared": str(self._offsets)} if self._offsets else {})

    def _changed(self, process, path):
        """Only a change of the timeline, or of a file that a commit may count, can alter what is read."""
        folder, _, name = path.rpartition("/")
        exists = path in self.world.objects
        assert path not in self._live_files, f"{path} is live, and was deleted or overwritten"
        if folder == layout.TIMELINE:
            instant = Instant.parse(name)
            assert exists or instant.state != "completed", "a completed instant was deleted"
            if exists:
                self._published(process, instant, path)
        elif parsed := DataFileName.parse(name):
            if not exists and any(p.startswith(f"{layout.TIMELINE}/{parsed.instant}_") for p in self.world.objects):
                self._cleanings += 1
            elif exists and (parsed.instant not in self._write_of or self._write_of[parsed.instant].over):
                self._check_if_stray(parsed.instant)

    def _check_if_stray(self, time):
        names = [path for path in self.world.objects if path.startswith(f"{layout.TIMELINE}/{time}")]
        if not names or any("_" in name for name in names):
            self._check()

    def _published(self, process, instant, path):
        if instant.state == "inflight":
            if instant.action in ("commit", "deltacommit"):
                self._write_of.setdefault(instant.requested, self._writing[process])
            return
        self.check_order(instant.completed or instant.requested, path)
        if instant.action == "rollback" and instant.state == "requested":
            target = records.decode(self.world.objects[path][0])["instantToRollback"]["commitTime"]
            if (write := self._write_of.pop(target, None)) and not (write.over or write.process.crashed):
                assert write.process.silenced or write.process.faults.refusal, "a live write was rolled back"
        elif instant.state == "completed" and instant.action in ("commit", "deltacommit"):
            if write := self._write_of.get(instant.requested):
                self._land(write, instant)
            self._check()

    def check_order(self, time, path):
        if (time, path) not in self._times:  # a process that wakes may put its requested instant again
            assert time > self._times[-1][0], "instant times are not unique and ordered"
            self._times.append((time, path))

    def _land(self, write, instant):
        assert not write.landed, "a write was committed twice"
        assert not write.refused, "a write that was reported as failed is visible"
        write.landed = True
        if write.move:
            self._offsets += 1
            assert write.move.end == str(self._offsets), "an offset was committed twice"
        self._model.apply(write.rows, instant.requested)
        self._states.append(self._model.rows())

    def _check(self):
        assert _rows(self._table) == self._states[-1], "the table differs from the model"
        snapshot = Snapshot.load(self._judge.storage)
        self._live_files = {file.path for each in snapshot.file_slices for file in each.files}
        self._live_files |= set(map(layout.tombstone_file, snapshot.timeline.carried.tombstone_files))
        assert self._live_files <= self.world.objects.keys(), "a live file is gone"

    def _open(self, process):
        return lw.Table.open(process.storage, clock=process, lock_expiry=timedelta(seconds=EXPIRY_SECONDS))

    @staticmethod
    @contextmanager
    def _one_worker():
        workers = pa.cpu_count()
        pa.set_cpu_count(1)
        try:
            yield
        finally:
            pa.set_cpu_count(workers)


def _rows(table):
    return sorted(tuple(row.values()) for row in table.scan().to_arrow().to_pylist())
