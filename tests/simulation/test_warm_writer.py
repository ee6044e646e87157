"""A handle that has just committed: what its next commit costs, and that it still sees what others have done."""

import json

import pytest

import lakewright as lw
from lakewright.format import layout
from lakewright.format.file_names import DataFileName
from lakewright.storage.base import LEASE_FILE
from tests.simulation.test_lock import is_data, on_call, opened
from tests.simulation.world import Crashed, Process, World
from tests.support.tables import ORDERS, batch, order, state


@pytest.fixture
def world(monkeypatch):
    monkeypatch.setattr("pyarrow.cpu_count", lambda: 1)
    return World(0)


class Recorded(Process):
    """A process that runs at once, and notes its calls."""

    def __init__(self, world, name):
        super().__init__(world, name)
        self.calls = []

    def call(self, verb, path, effect, can_land_late=False):
        self.calls.append((verb, path))
        return effect()

    def listed_partitions(self):
        return [path for verb, path in self.calls if verb == "list" and not path.startswith(".hoodie")]


@pytest.fixture
def process(world):
    return Recorded(world, "warm")


@pytest.fixture
def table(process):
    contract = {"key": "id", "ordering": "seq", "partition_by": "region", "type": "merge_on_read"}
    lw.Table.create(process.storage, ORDERS, clock=process, **contract)
    table = opened(process)
    table.bulk_insert(batch(*(order(name, 1, region=name) for name in "abc")))
    table.upsert(batch(order("a", 2, region="a")))
    process.calls.clear()
    return table


@pytest.fixture
def other(world, table):
    return opened(Process(world, "other"))


def base_files(world, partition):
    return sorted(path for path in world.objects if path.startswith(f"region={partition}/") and ".parquet" in path)


def test_it_leaves_the_lock_free_after_each_commit(world, table):
    table.upsert(batch(order("b", 2, region="b")))
    assert json.loads(world.objects[LEASE_FILE][0])["expired"]


def test_it_lists_no_partition_after_the_writes_and_services_of_another_process(process, table, other):
    other.upsert(batch(order("b", 5, region="b"), order("d", 5, region="d")))
    other.maintenance.compact()
    table.upsert(batch(order("b", 3, region="b"), order("d", 6, region="d")))
    other.maintenance.clean(retain_commits=1)
    other.maintenance.archive(3)
    table.upsert(batch(order("c", 7, region="c"), order("a", 7, region="b")))
    assert process.listed_partitions() == []
    assert state(other) == [("a", 7), ("b", 5), ("c", 7), ("d", 6)]


def test_it_writes_again_if_another_process_commits_between_its_reading_and_its_lock(process, table, other):
    def is_heartbeat(verb, path):
        return verb == "touch" and path.startswith(layout.HEARTBEATS)

    on_call(process, is_heartbeat, lambda: other.upsert(batch(order("new", 9, region="c"))))
    table.upsert(batch(order("new", 3, region="a")))
    assert state(other) == [("a", 2), ("b", 1), ("c", 1), ("new", 9)]


def test_it_waits_for_spark_which_took_the_lock_since_its_last_commit(world, process, table):
    sparks = {"expired": False, "validUntil": int(world.time * 1000) + 60_000, "owner": "spark"}
    Process(world, "spark").storage.touch(LEASE_FILE, json.dumps(sparks).encode())
    began = world.time
    table.upsert(batch(order("a", 3, region="a")))
    assert world.time - began > 60


def test_it_starts_from_the_restored_table(table, other):
    first = other.history()[0]
    table.upsert(batch(order("new", 5, region="a")))
    other.maintenance.restore(first.requested)
    table.upsert(batch(order("new", 2, region="b"), order("a", 1, "late", region="a")))
    assert state(other, ("id", "seq", "status"))[::3] == [("a", 1, "late"), ("new", 2, "open")]


def test_it_reads_the_timeline_again_before_a_commit_that_took_long(world, process, table):
    def slow_while_an_engine_begins_without_the_lock():
        world.time += 3
        time = str(int(max(each.last_time for each in table.history())) + 1)
        for name, content in (("requested", b""), ("inflight", b"{}")):
            process.storage.touch(f"{layout.TIMELINE}/{time}.deltacommit.{name}", content)

    on_call(process, is_data, slow_while_an_engine_begins_without_the_lock)
    with pytest.raises(lw.BusyError, match="without the lock"):
        table.upsert(batch(order("a", 3, region="a")))


def test_it_starts_no_log_behind_the_late_upload_of_a_failed_write(world, table):
    failing, late = Process(world, "failing"), {}
    handle = opened(failing)
    handle.upsert(batch(order("a", 3, region="a")))

    def time_out():
        path = base_files(world, "b")[-1]
        late[path] = world.objects[path]
        raise lw.StorageError("The request timed out.")

    on_call(failing, is_data, time_out, after=True)
    with pytest.raises(lw.StorageError):
        handle.upsert(batch(order("new", 1, region="b")))
    table.upsert(batch(order("a", 4, region="a")))
    world.objects.update(late)
    table.upsert(batch(order("b", 4, region="b")))
    [stray] = (DataFileName.parse(path.partition("/")[2]) for path in late)
    [rewritten] = (each for each in table.file_slices() if each.file_id == stray.file_id)
    assert (rewritten.instant > stray.instant, rewritten.logs) == (True, ())


def test_archival_deletes_the_heartbeats_that_it_leaves(world, table, other):
    table.upsert(batch(order("a", 3, region="a")))
    assert any(path.startswith(layout.HEARTBEATS) for path in world.objects)
    other.maintenance.archive(1)
    assert not any(path.startswith(layout.HEARTBEATS) for path in world.objects)


def test_what_it_leaves_by_committing_and_by_dying_is_cleaned(world, process, table, other):
    def die():
        process.call = lambda *_: die()
        raise Crashed

    table.upsert(batch(order("a", 3, region="a")))
    on_call(process, is_data, die, after=True)
    with pytest.raises(Crashed):
        table.upsert(batch(order("new", 1, region="b")))
    assert len(base_files(world, "b")) == 2
    world.time += 60
    other.maintenance.clean()
    assert len(base_files(world, "b")) == 1
    assert [path for path in world.objects if path.startswith((layout.HEARTBEATS, layout.MARKERS))] == []
