"""One seeded history of writers, services and a reader on a table, judged against a dictionary after every step."""

import random
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from unittest.mock import patch

import pyarrow as pa

import lakewright as lw
from lakewright.commit import metadata_keeper, metadata_retention
from lakewright.format import layout, records
from lakewright.format.dialects import DIALECTS
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.metadata.properties import has_metadata_table
from lakewright.metadata.table import FOLDER
from lakewright.snapshot.snapshot import Snapshot
from tests.listings import latest_listed_files
from tests.simulation.world import EXPIRY_SECONDS, Faults, Process, World
from tests.tables import key_files_from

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
PREPARED = [(0, 1), (0, 1), (1,), (2,)]  # the keys of the commits that a history may start with

# Each is given the table's `maintenance`, and a commit that has completed.
SERVICES = {
    "compact": lambda services, _: services.compact(),
    "schedule": lambda services, _: services.compact(step="schedule"),
    "compact_logs": lambda services, _: services.compact_logs(),
    "cluster": lambda services, _: services.cluster(["n"]),
    "clean": lambda services, _: services.clean(retain_commits=1),
    "clean_versions": lambda services, _: services.clean(retain_versions=1, all_orphans=True),
    "archive": lambda services, _: services.archive(1),
    "expire": lambda services, _: services.expire(timedelta(seconds=EXPIRY_SECONDS)),
    "savepoint": lambda services, commit: services.savepoint(commit),
    "restore": lambda services, commit: services.restore(commit),
    "auto": lambda services, _: services.auto(lw.Retention(commits=1)),
}


@dataclass
class Write:
    """`refused` says that its caller was told that nothing was written."""

    process: Process
    rows: list
    move: lw.CheckpointMove | None
    landed: bool = False
    refused: bool = False
    over: bool = False
    discarded: bool = False  # by a restore


class Model:
    def __init__(self, rule, by_partition):
        self._rule, self._by_partition = rule, by_partition
        self._latest, self._tombstones = {}, {}

    def apply(self, rows, requested):
        for row in rows:
            key = (row["id"], row["region"] if self._by_partition else None)
            rank = (row["seq"] if self._rule == "event_time" else 0, requested)
            stored_rank, stored = self._latest.get(key, ((-1, ""), None))
            live = stored is not None and not stored["gone"]
            if rank < stored_rank or (row["gone"] and not live and self._rule != "event_time"):
                continue
            self._latest[key] = (rank, row | {"n": row["n"] + stored["n"]} if live and self._rule == "partial" else row)
            if row["gone"] and self._rule == "event_time":
                self._tombstones[key] = self._latest[key]

    def drop(self, regions):
        """A dropped row leaves no tombstone, so an earlier one counts again."""
        kept = {key: (rank, row) for key, (rank, row) in self._latest.items() if row["region"] not in regions}
        self._latest = self._tombstones | kept

    def rows(self):
        return sorted(tuple(row.values()) for _, row in self._latest.values() if not row["gone"])


@cache
def _prepared(layout_number, rule, commits, version, metadata_table):
    """The objects of a table that is empty, or has something to compact and clean; and its commits."""
    process = Process(World(0), "creator")
    contract = {"key": "id", "partition_by": "region", "delete_marker": "gone", **LAYOUTS[layout_number], **RULES[rule]}
    table = lw.Table.create(
        process.storage, SCHEMA, clock=process, version=version, metadata_table=metadata_table, **contract
    )
    batches = [
        [{"id": id, "seq": 0, "region": "eu", "n": 1, "gone": False} for id in ids] for ids in PREPARED[:commits]
    ]
    made = [(rows, table.upsert(pa.Table.from_pylist(rows, SCHEMA)).requested) for rows in batches]
    return process.world.objects, made


class History:
    def __init__(self, seed, version=9, metadata_table=False):
        """In every third history with a metadata table, the first commit builds it."""
        self._metadata_table = metadata_table
        self._key_files = key_files_from(0) if seed % 4 == 2 else nullcontext()
        self._version, self._timeline = version, DIALECTS[version].timeline_folder
        self._random = rng = random.Random(seed)
        self.world = World(seed, self._changed)
        layout_number = rng.randrange(len(LAYOUTS) - (version < 8))
        settings = LAYOUTS[layout_number]
        rule = rng.choice(list(RULES)[: 2 if settings is NON_BLOCKING else 3])
        self._model = Model(rule, "buckets" in settings)
        objects, commits = _prepared(
            layout_number, rule, rng.choice([0, 2, 4, 4]), version, metadata_table and seed % 3 > 0
        )
        self.world.objects.update(objects)
        self._offsets, self._removals, self._after, self._saved = 0, 0, {}, set()
        for rows, requested in commits:
            self._model.apply(rows, requested)
            self._after[requested] = deepcopy(self._model), 0
        self._states, self._seen = [self._model.rows()], set(objects)
        # A history that keeps to a few services has them meet each other more often.
        self._services = rng.sample(
            [*SERVICES, "archive", "archive", "compact", "clean", "cluster"], rng.choice([2, 4])
        )
        self._writing, self._write_of, self._live_files, self._last_time = {}, {}, set(), ""
        self._logged_between = {}
        self._judge = Process(self.world, "judge")

    def play(self):
        rng = self._random
        kinds = {"crash": 0.002, "refusal": 0.006, "lost_reply": 0.006, "late_request": 0.01, "slowness": 0.006}
        chances = {name: chance for name, chance in (kinds | {"pause": 0.012}).items() if rng.random() < 0.6}
        faults = Faults(**chances, skew_seconds=rng.choice([0, 1, 3600]))
        plans = [("writer 1", self._write), ("writer 2", self._write), ("services 1", self._maintain)]
        others = [("writer 3", self._write), ("services 2", self._maintain)]
        with self._one_worker(), self._busy_metadata_table(), self._key_files:
            self._table = self._open(self._judge)
            for name, work in plans + rng.sample([*others, ("reader", self._read)], rng.choice([1, 2])):
                delay = (
                    rng.choice([0, 1, 1, EXPIRY_SECONDS])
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
            except lw.RetryableError as error:
                write.refused = True
                was_restored = "restored" in str(error)
                assert process.silenced or process.faults.refusal or was_restored, "a writer starved"
            except lw.CommitUnknownError:
                pass
            assert write.discarded or not (write.landed and write.refused), (
                "a write that was reported as failed is visible"
            )
            write.over = True

    def _maintain(self, process):
        for service in self._random.choices(self._services, k=3):
            commit = self._random.choice([*self._after][-3:] or ["0"])
            refusals = (lw.TimeRangeError,) if service in ("savepoint", "restore") else ()
            with suppress(lw.StorageError, lw.RetryableError, lw.CommitUnknownError, *refusals), self._unless_cleaned():
                SERVICES[service](self._open(process).maintenance, commit)
            process.sleep(self._random.uniform(0, EXPIRY_SECONDS / 2))

    def _read(self, process):
        first = len(self._states) - 1
        with suppress(lw.StorageError, lw.RetryableError), self._unless_cleaned():
            assert _rows(self._open(process)) in self._states[first:], "a read is not of one whole commit"

    @contextmanager
    def _unless_cleaned(self):
        """One commit is retained, so a slow read may lose its files. It must then fail, and say so."""
        removals = self._removals
        try:
            yield
        except lw.CorruptTableError as error:
            if self._removals == removals or "cleaning" not in str(error):
                raise

    def _recover(self):
        """With the faults over, the next run of each service leaves nothing pending."""
        self.world.time += 3600
        maintenance = self._table.maintenance
        lock = self._judge.storage.table_lock(self._judge, timedelta(seconds=EXPIRY_SECONDS))
        assert lock.acquire(60), "a dead process keeps the lock"
        lock.release()
        self.world.time += 3600  # taking the lock may have brought out a dead process's request
        maintenance.clean(retain_commits=1)
        maintenance.compact(step="execute")
        assert {each.state for each in self._table.history()} <= {"completed"}, "an instant stays pending"
        self._check()
        if self._saved:  # the oldest savepoint is still whole, whatever ran after it
            maintenance.restore(min(self._saved, key=list(self._after).index))
        assert self._table.checkpoints() == ({"shared": str(self._offsets)} if self._offsets else {})

    def _changed(self, process, path):
        """Only a change of the timeline, or of a file that a commit may count, can alter what is read."""
        folder, _, name = path.rpartition("/")
        exists, is_new = path in self.world.objects, path not in self._seen
        assert path not in self._live_files, f"{path} is live, and was deleted or overwritten"
        self._seen.add(path)
        if folder == self._timeline and (instant := Instant.parse(name)):
            if exists and is_new:
                self._published(process, instant, path)
            elif exists or instant.state == "completed":  # archived, restored away, or put back
                self._check()
        elif path.startswith(FOLDER) or path == layout.PROPERTIES:
            self._check_metadata_table(Snapshot.load(self._judge.storage))
        elif parsed := DataFileName.parse(name):
            self._check_no_log_is_hidden([path] if exists else [])
            if not exists:
                self._removals += 1
            elif parsed.commit not in self._write_of or self._write_of[parsed.commit].over:
                self._check_if_stray(parsed.commit)

    def _check_if_stray(self, time):
        names = [path for path in self.world.objects if path.startswith(f"{self._timeline}/{time}")]
        if not names or any(not name.endswith(("requested", "inflight")) for name in names):
            self._check()

    def _published(self, process, instant, path):
        if instant.state == "inflight":
            if instant.action in ("commit", "deltacommit") and process in self._writing:
                self._write_of.setdefault(instant.requested, self._writing[process])
            return
        if self._version >= 8 or instant.state == "requested":
            self.check_order(instant.last_time)
        record = records.decode(self.world.objects[path][0])
        if instant.action == "savepoint":
            self._saved.add(instant.requested)
        elif instant.action == "rollback" and instant.state == "requested":
            target = record["instantToRollback"]["commitTime"]
            if (write := self._write_of.pop(target, None)) and not (write.over or write.process.crashed):
                assert write.process.silenced or write.process.faults.refusal, "a live write was rolled back"
        elif instant.action == "restore" and instant.state == "requested":
            self._rewind(record["savepointToRestoreTimestamp"])
        elif instant.state == "completed" and instant.action in WRITE_ACTIONS:
            if write := self._write_of.get(instant.requested):
                self._land(write, instant)
            elif record["operationType"] == "DELETE_PARTITION":
                self._model.drop({path.removeprefix("region=") for path in record["partitionToReplaceFileIds"]})
                self._states.append(self._model.rows())
            self._after[instant.requested] = deepcopy(self._model), self._offsets
            if self._version < 8:  # a service that completes late still stands where it began
                times = sorted(self._after)
                if instant.requested != times[-1]:
                    self._after[instant.requested] = self._after[times[times.index(instant.requested) - 1]]
                self._after = {time: self._after[time] for time in times}
            self._check()

    def check_order(self, time):
        assert time > self._last_time, "instant times are not unique and ordered"
        self._last_time = time

    def _rewind(self, commit):
        while next(reversed(self._after)) != commit:
            time, _ = self._after.popitem()
            self._saved.discard(time)
            if write := self._write_of.get(time):
                write.discarded = True
        self._model, self._offsets = deepcopy(self._after[commit])
        self._states.append(self._model.rows())
        self._removals += 1
        self._check()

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
        self._live_files |= set(map(layout.tombstone_file, snapshot.timeline.extra_metadata.tombstone_files))
        assert self._live_files <= self.world.objects.keys(), "a live file is gone"
        commits = snapshot.timeline.commits if self._version >= 8 else {}
        self._logged_between = {
            each.group: (each.instant, commits[log.instant].completed)
            for each in snapshot.latest_slices
            for log in each.logs
            if log.instant in commits
        }
        self._check_no_log_is_hidden(self.world.objects)
        self._check_metadata_table(snapshot)

    def _check_no_log_is_hidden(self, paths):
        """Spark gives a log to the last base file begun before it completed, even if that one is not committed."""
        for partition, _, name in (path.rpartition("/") for path in paths if path.endswith(".parquet")):
            if (base := DataFileName.parse(name)) and (times := self._logged_between.get((partition, base.file_id))):
                is_compacted = f"{self._timeline}/{base.instant}.compaction.requested" in self._seen
                is_in_the_way = times[0] < base.instant < times[1] and not is_compacted
                assert not is_in_the_way, "a log is behind an uncommitted write's base file"

    def _check_metadata_table(self, snapshot):
        if has_metadata_table(snapshot.properties):
            stored = {(file.path, file.size) for each in snapshot.file_slices for file in each.files}
            assert latest_listed_files(snapshot.timeline) == stored, "Hudi would read other files by the metadata table"

    def _open(self, process):
        thresholds = {"compact_after_commits": 2, "timeline_commits": 1, "metadata_table": self._metadata_table}
        return lw.Table.open(
            process.storage, clock=process, lock_expiry=timedelta(seconds=EXPIRY_SECONDS), **thresholds
        )

    @staticmethod
    @contextmanager
    def _busy_metadata_table():
        """So that a short history compacts and archives it."""
        with patch.object(metadata_keeper, "_FEWEST_LOGS", 2), patch.object(metadata_retention, "_MOST_SLICES", 2):
            yield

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
