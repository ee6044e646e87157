"""One seeded history of writers, services and a reader on a table, judged against a dictionary after every step."""

import random
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import lakewright as lw
from lakewright.commit import metadata_updater
from lakewright.format import layout, records
from lakewright.format.dialects import DIALECTS
from lakewright.format.file_names import DataFileName
from lakewright.format.instants import WRITE_ACTIONS, Instant
from lakewright.metadata import writer as metadata_writer
from lakewright.metadata.properties import has_metadata_table
from lakewright.metadata.table import FOLDER
from lakewright.snapshot.snapshot import Snapshot
from lakewright.write import file_tasks, writer
from tests.simulation.cluster import SimulatedCluster
from tests.simulation.world import EXPIRY_SECONDS, Faults, Process, World, one_worker
from tests.support.listings import latest_listed_files
from tests.support.tables import key_files_from, weak_index
from tests.support.workloads import CHANGE_LOG, MERGE_RULES, MIXED, UPSERTS, Dictionary, Write, state_of

# By the seed's remainder. Half of the histories that are not of plain upserts have a cluster.
WORKLOADS = [MIXED, UPSERTS, CHANGE_LOG, CHANGE_LOG, UPSERTS]
NON_BLOCKING = {"type": "merge_on_read", "buckets": 1, "concurrency": "non_blocking"}
LAYOUTS = [
    {"type": "copy_on_write"},
    {"type": "merge_on_read"},
    {"type": "merge_on_read", "small_file_limit": 0},
    {"type": "merge_on_read", "buckets": 1},
    NON_BLOCKING,
]
PREPARED = [(0, 1), (0, 1), (1,), (2,)]  # the keys of the commits that a history may start with
TINY_BUDGET = 160  # This is less than a user may set, so that two rows are enough for a load in one pass.

# Each is given the table's `maintenance`, and a commit that has completed.
SERVICES = {
    "compact": lambda services, _: services.compact(),
    "schedule": lambda services, _: services.compact(step="schedule"),
    "compact_logs": lambda services, _: services.compact_logs(),
    "cluster": lambda services, _: services.cluster(["id"]),
    "clean": lambda services, _: services.clean(retain_commits=1),
    "clean_versions": lambda services, _: services.clean(retain_versions=1, all_orphans=True),
    "archive": lambda services, _: services.archive(1),
    "expire": lambda services, _: services.expire(timedelta(seconds=EXPIRY_SECONDS)),
    "savepoint": lambda services, commit: services.savepoint(commit),
    "restore": lambda services, commit: services.restore(commit),
    "auto": lambda services, _: services.auto(lw.Retention(commits=1)),
}


@dataclass
class Call:
    """A process's call of a write. `refused` says that its caller was told that nothing was written."""

    process: Process
    write: Write
    move: lw.CheckpointMove | None
    landed: bool = False
    refused: bool = False
    over: bool = False
    discarded: bool = False  # by a restore


@cache
def _prepared(workload, layout_number, rule, commits, version, metadata_table):
    """The objects of a table that is empty, or has something to compact and clean; and its commits."""
    process = Process(World(0), "creator")
    contract = LAYOUTS[layout_number] | workload.contract(rule)
    table = lw.Table.create(
        process.storage, workload.schema, clock=process, version=version, metadata_table=metadata_table, **contract
    )
    writes = [Write([workload.row(id, 0) for id in ids], workload.schema) for ids in PREPARED[:commits]]
    made = [(write, write.run(table).requested) for write in writes]
    return process.world.objects, made


class History:
    def __init__(self, seed, version=9, metadata_table=False):
        """In every third history with a metadata table, the first commit builds it."""
        self._metadata_table = metadata_table
        self._workload = workload = WORKLOADS[seed % len(WORKLOADS)]
        self._has_cluster = workload is not UPSERTS and seed % 2 == 1
        self._is_steady = seed % 7 in (2, 6)  # its writers go on long enough to keep their views and resume the lock
        self._key_files = weak_index() if seed % 3 == 1 else key_files_from(0) if seed % 4 == 2 else nullcontext()
        self._version, self._timeline = version, DIALECTS[version].timeline_folder
        self._random = rng = random.Random(seed)
        self.world = World(seed, self._changed)
        layout_number = rng.randrange(len(LAYOUTS) - (version < 8))
        settings = LAYOUTS[layout_number]
        self._loads_in_one_pass = seed % 11 < 7 and not (self._has_cluster or "buckets" in settings)
        rule = rng.choice(MERGE_RULES[: 2 if settings is NON_BLOCKING else 3])
        self._model = Dictionary(workload, rule, "buckets" in settings)
        objects, commits = _prepared(
            workload, layout_number, rule, rng.choice([0, 2, 4, 4]), version, metadata_table and seed % 3 > 0
        )
        self.world.objects.update(objects)
        self._offsets, self._removals, self._after, self._saved = 0, 0, {}, set()
        for write, requested in commits:
            self._model.apply(write, requested)
            self._after[requested] = deepcopy(self._model), 0
        self._states, self._seen = [self._model.state()], set(objects)
        # A history that keeps to a few services has them meet each other more often.
        self._services = rng.sample(
            [*SERVICES, "archive", "archive", "compact", "clean", "cluster"], rng.choice([2, 4])
        )
        if workload is MIXED and rule != "partial" and rng.random() < 0.5:  # there `n` has a strategy
            self._services.append("alter")
        self._writing, self._call_of, self._live_files, self._last_time = {}, {}, set(), ""
        self._logged_between, self._maker_of, self._landed_late = {}, {}, set()
        self._judge = Process(self.world, "judge")

    def play(self):
        rng = self._random
        faults = Faults.drawn(rng)
        plans = [("writer 1", self._write), ("writer 2", self._write), ("services 1", self._maintain)]
        others = [("writer 3", self._write), ("services 2", self._maintain)]
        with one_worker(), self._busy_metadata_table(), self._key_files, self._seeded_tokens(), self._loads():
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
        for _ in range(5 if self._is_steady else rng.choice([1, 2])):
            if self._is_steady:
                process.sleep(rng.choice([0, 0, rng.uniform(0, EXPIRY_SECONDS)]))
            write = self._workload.random_write(rng, [*self._after])
            has_source = rng.random() < 0.25 and not write.overwrites
            # Every writer that takes from the shared source begins where it last stood.
            start = str(self._offsets) if self._offsets else None
            move = lw.CheckpointMove("shared", start, str(self._offsets + 1)) if has_source else None
            self._writing[process] = call = Call(process, write, move)
            try:
                table = table or self._open(process)
                write.run(table, move)
                assert call.landed, "an acknowledged write is not on the timeline"
            except (lw.StorageError, lw.CheckpointConflictError):
                call.refused = True
            except lw.RetryableError as error:
                call.refused = True
                was_restored = "restored" in str(error)
                assert process.silenced or process.faults.refusal or was_restored, "a writer starved"
            except lw.CommitUnknownError:
                pass
            assert call.discarded or not (call.landed and call.refused), (
                "a write that was reported as failed is visible"
            )
            call.over = True

    def _maintain(self, process):
        for service in self._random.choices(self._services, k=3):
            commit = self._random.choice([*self._after][-3:] or ["0"])
            refusals = (lw.TimeRangeError,) if service in ("savepoint", "restore") else ()
            with suppress(lw.StorageError, lw.RetryableError, lw.CommitUnknownError, *refusals), self._unless_cleaned():
                if service == "alter":
                    self._open(process).alter_columns(dropped="n", renamed={"note": "remark"}, keep_old=True)
                else:
                    SERVICES[service](self._open(process).maintenance, commit)
            process.sleep(self._random.uniform(0, EXPIRY_SECONDS / 2))

    def _read(self, process):
        first = len(self._states) - 1
        with suppress(lw.StorageError, lw.RetryableError), self._unless_cleaned():
            assert state_of(self._open(process)) in self._states[first:], "a read is not of one whole commit"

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
        self._landed_late.clear()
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
            self._maker_of.setdefault(path, (process, parsed.commit))
            if exists and self.world.in_event:  # An upload that timed out may hide logs, until the next cleaning.
                self._landed_late.add(path)
            self._check_no_log_is_hidden([path] if exists else [])
            if not exists:
                self._removals += 1
            elif parsed.commit not in self._call_of or self._call_of[parsed.commit].over:
                self._check_if_stray(parsed.commit)

    def _check_if_stray(self, time):
        names = [path for path in self.world.objects if path.startswith(f"{self._timeline}/{time}")]
        if not names or any(not name.endswith(("requested", "inflight")) for name in names):
            self._check()

    def _published(self, process, instant, path):
        if instant.state == "inflight":
            if instant.action in ("commit", "deltacommit", "replacecommit") and process in self._writing:
                self._call_of.setdefault(instant.requested, self._writing[process])
            return
        if self._version >= 8 or instant.state == "requested":
            self.check_order(instant.last_time)
        record = records.decode(self.world.objects[path][0])
        if instant.action == "savepoint":
            self._saved.add(instant.requested)
        elif instant.action == "rollback" and instant.state == "requested":
            target = record["instantToRollback"]["commitTime"]
            if (call := self._call_of.pop(target, None)) and not (call.over or call.process.crashed):
                assert call.process.silenced or call.process.faults.refusal, "a live write was rolled back"
        elif instant.action == "restore" and instant.state == "requested":
            self._rewind(record["savepointToRestoreTimestamp"])
        elif instant.state == "completed" and instant.action in WRITE_ACTIONS:
            if call := self._call_of.get(instant.requested):
                self._land(call, instant)
                self._check_no_second_run_is_left(call.process, instant.requested, record)
            elif record["operationType"] == "DELETE_PARTITION":
                self._model.drop({path.removeprefix("region=") for path in record["partitionToReplaceFileIds"]})
                self._states.append(self._model.state())
            elif record["operationType"] == "INSERT_OVERWRITE_TABLE":
                self._model.alter(dropped="n", old="note", new="remark")
                self._states.append(self._model.state())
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
            if call := self._call_of.get(time):
                call.discarded = True
        self._model, self._offsets = deepcopy(self._after[commit])
        self._states.append(self._model.state())
        self._removals += 1
        self._check()

    def _land(self, call, instant):
        assert not call.landed, "a write was committed twice"
        assert not call.refused, "a write that was reported as failed is visible"
        call.landed = True
        if call.move:
            self._offsets += 1
            assert call.move.end == str(self._offsets), "an offset was committed twice"
        self._model.apply(call.write, instant.requested, has_checkpoint=bool(call.move))
        self._states.append(self._model.state())

    def _check(self):
        assert state_of(self._table) == self._states[-1], "the table differs from the model"
        snapshot = Snapshot.load(self._judge.storage)
        self._live_files = {file.path for each in snapshot.file_slices for file in each.files}
        self._live_files |= set(map(layout.tombstone_file, snapshot.timeline.extra_metadata.tombstone_files))
        assert self._live_files <= self.world.objects.keys(), "a live file is gone"
        commits = snapshot.timeline.commits if self._version >= 8 else {}
        plans = {
            each.requested: snapshot.timeline.planned_groups(each) for each in snapshot.timeline.pending("compaction")
        }
        self._logged_between = {}
        for each in snapshot.latest_slices:
            # Spark starts a slice at a plan's time. If it misses a joined log, it still reads those that were joined.
            starts = [each.instant, *(time for time, groups in plans.items() if each.group in groups)]
            ends = [
                commits[log.instant].completed for log in each.logs if log.instant in commits and not log.notes.joins
            ]
            self._logged_between[each.group] = [(max(time for time in starts if time < end), end) for end in ends]
        self._check_no_log_is_hidden(self.world.objects)
        self._check_metadata_table(snapshot)

    def _check_no_log_is_hidden(self, paths):
        """Spark gives a log to the last base file begun before it completed, even if that one is not committed."""
        bases = (path for path in paths if path.endswith(".parquet") and path not in self._landed_late)
        for partition, _, name in (path.rpartition("/") for path in bases):
            if (base := DataFileName.parse(name)) and (times := self._logged_between.get((partition, base.file_id))):
                is_compacted = f"{self._timeline}/{base.instant}.compaction.requested" in self._seen
                is_in_the_way = any(start < base.instant < end for start, end in times) and not is_compacted
                assert not is_in_the_way, "a log is behind an uncommitted write's base file"

    def _check_no_second_run_is_left(self, process, commit, record):
        """Spark reads every file that bears a completed commit's time. A late worker deletes its own."""
        made = {path for path in self.world.objects if self._maker_of.get(path) == (process, commit)}
        named = {stat["path"] for stats in record["partitionToWriteStats"].values() for stat in stats}
        assert made <= named, "a task's second run has left its file"

    def _check_metadata_table(self, snapshot):
        if has_metadata_table(snapshot.properties):
            stored = {(file.path, file.size) for each in snapshot.file_slices for file in each.files}
            assert latest_listed_files(snapshot.timeline) == stored, "Hudi would read other files by the metadata table"

    def _open(self, process):
        thresholds = {"compact_after_commits": 2, "timeline_commits": 1, "metadata_table": self._metadata_table}
        executor = SimulatedCluster(process).executor if self._has_cluster and process is not self._judge else None
        expiry = timedelta(seconds=EXPIRY_SECONDS)
        table = lw.Table.open(process.storage, clock=process, executor=executor, lock_expiry=expiry, **thresholds)
        if self._loads_in_one_pass and process in self._writing:
            policy = table.policy.model_copy(update={"memory_budget": TINY_BUDGET})
            table.context = replace(table.context, policy=policy)
        return table

    def _loads(self):
        """With so few keys, hardly any upsert would be guessed to be a load."""
        return patch.object(writer, "_has_new_keys", lambda *_: True) if self._loads_in_one_pass else nullcontext()

    def _seeded_tokens(self):
        """A run on a cluster names its files by a random token, and the order of names must replay too."""
        # NumPy seeds itself from `secrets` when it is first used, which would shift the first history's numbers.
        return patch.object(file_tasks, "secrets", SimpleNamespace(randbits=self.world.random.getrandbits))

    @staticmethod
    @contextmanager
    def _busy_metadata_table():
        """So that a short history compacts and archives it."""
        with patch.object(metadata_updater, "_FEWEST_LOGS", 2), patch.object(metadata_writer, "_MOST_SLICES", 2):
            yield
