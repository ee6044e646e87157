"""Requests that overlap on S3: how few there are, that they do overlap, and what a failure among them leaves."""

import gc
import os
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from lakewright.execution.threads import Executor
from lakewright.format.file_names import DataFileName
from lakewright.read import fetching, scan
from lakewright.snapshot.files import DataFile
from lakewright.storage import open_storage
from lakewright.storage.prefetch import ByteRange, prefetch
from lakewright.storage.s3 import client as s3_client
from lakewright.storage.s3 import storage as s3_storage
from tests.s3.proxy import Reply, refuse
from tests.s3.server import unfinished_uploads
from tests.support.tables import ORDERS, batch, order, state

pytestmark = pytest.mark.s3

PATIENCE = 20  # only a failing test waits this long
REGIONS = ("a", "e", "f")


def held():
    clients = s3_client._clients.values()
    return [each for client in clients for ranges in client.prefetched._files.values() for each in ranges]


@pytest.fixture(autouse=True)
def _nothing_stays_held():
    yield
    gc.collect()
    assert held() == []


@pytest.fixture
def small_parts(monkeypatch):
    """The least that a store takes."""
    monkeypatch.setattr(s3_storage, "PART_BYTES", 5 * 2**20)
    return s3_storage.PART_BYTES


def only_together(count):
    """A fault that answers none until that many have come. If they never do, it refuses them."""
    barrier = threading.Barrier(count, timeout=PATIENCE)

    def answer(request):
        try:
            barrier.wait()
        except threading.BrokenBarrierError:
            return refuse(400, "CameAlone")(request)
        return request.forward()

    return answer


def is_log(request):
    return ".log." in request.path and ".marker." not in request.path


def is_part(request):
    return "partNumber" in request.path


def ranges(proxy):
    asked = (request.headers["Range"].removeprefix("bytes=").split("-") for request in proxy.requests)
    return [range(int(first), int(last) + 1) for first, last in asked]


def with_logs(url, commits=2):
    table = lw.Table.create(url, ORDERS, key="id", ordering="seq", partition_by="region", type="merge_on_read")
    for seq in range(commits + 1):
        table.upsert(batch(*(order(region, seq, region=region) for region in REGIONS)))
    return table


def stored(url, rows, **settings):
    storage, name = open_storage(url), DataFileName("id", "1", token="0-0-0")
    with storage.create(str(name)) as sink:
        pq.write_table(rows, sink, compression="none", use_dictionary=False, **settings)
        return storage, DataFile("", str(name), sink.tell(), name)


def read(storage, file, columns, groups=None):
    with fetching.open_base_file(storage, file) as source:
        for _, group in source.groups(columns, groups):
            yield from group


def numbers(count):
    return pa.table({name: np.random.default_rng(seed).random(count) for seed, name in enumerate("abcd")})


def test_a_read_asks_for_all_small_slices_at_once_and_for_each_file_once(s3, proxy):
    with_logs(s3)
    proxy.requests.clear()
    proxy.cause(only_together(3 * len(REGIONS)), lambda request: "Range" in request.headers)
    assert state(lw.Table.open(s3)) == [(region, 2) for region in REGIONS]
    paths = Counter(request.path for request in proxy.requests if "Range" in request.headers)
    assert list(paths.values()) == [1] * 3 * len(REGIONS)


def test_logs_beyond_what_is_held_are_read_too(s3, monkeypatch):
    table = with_logs(s3, commits=3)
    monkeypatch.setattr(fetching, "PREFETCHED_LOG_BYTES", table.file_slices()[0].logs[0].size + 100)
    assert state(lw.Table.open(s3)) == [(region, 3) for region in REGIONS]


def test_an_upsert_writes_its_logs_at_once_and_sends_them_unasked(s3, proxy):
    table = with_logs(s3, commits=0)
    proxy.cause(only_together(len(REGIONS)), lambda request: request.method == "PUT" and is_log(request))
    table.upsert(batch(*(order(region, 1, region=region) for region in REGIONS)))
    assert (state(table), proxy.faults_caused) == ([(region, 1) for region in REGIONS], len(REGIONS))
    assert [request.path for request in proxy.requests if "Expect" in request.headers] == []


def test_one_refused_log_among_many_leaves_none_of_the_others(s3, s3_server, proxy):
    table = with_logs(s3, commits=0)
    before = s3_server.keys(s3)
    proxy.cause(refuse(403, "AccessDenied"), lambda request: request.method == "PUT" and is_log(request), times=1)
    with pytest.raises(lw.StorageError, match="access is denied"):
        table.upsert(batch(*(order(region, 1, region=region) for region in REGIONS)))
    assert [key for key in s3_server.keys(s3) if not key.startswith(".hoodie/.temp/")] == before


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (refuse(403, "AccessDenied"), lw.StorageError, r"region=e/.*\.log\..*access is denied"),
        (refuse(404, "NoSuchKey"), lw.CorruptTableError, r"region=e/.*\.log\..* is gone"),
        (lambda _: Reply(206, b"short"), lw.CorruptTableError, r"region=e/.*\.log\..* is damaged"),
    ],
)
def test_a_fetch_that_fails_in_the_background_fails_the_read_by_name(s3, proxy, fault, error, message):
    with_logs(s3, commits=1)
    proxy.cause(fault, lambda request: is_log(request) and "region=e" in request.bucket_and_key[1])
    with pytest.raises(error, match=message):
        lw.Table.open(s3).scan().to_arrow()


def test_a_dropped_read_ends_its_fetches_and_frees_their_bytes(s3, proxy, monkeypatch):
    monkeypatch.setattr(scan, "_FILES_PER_RUN", 1)
    with_logs(s3, commits=1)
    dropped, table = threading.Event(), lw.Table.open(s3, executor=Executor(1))
    proxy.cause(lambda _: dropped.wait(PATIENCE) and None, lambda r: is_log(r) and "region=f" in r.bucket_and_key[1])
    reader = table.scan().to_reader()
    reader.read_next_batch()
    unanswered = [each.request for each in held() if not each.request.done()]
    del reader
    assert unanswered
    assert (all(request.done() for request in unanswered), held()) == (True, [])
    dropped.set()


def test_only_the_wanted_columns_of_the_wanted_row_groups_are_fetched(s3, proxy):
    rows = numbers(200_000)
    storage, file = stored(s3, rows, row_group_size=50_000)
    proxy.requests.clear()
    found = pa.concat_tables(read(storage, file, ["a", "b", "d"], [0, 2]))
    assert found == pa.concat_tables([rows[:50_000], rows[100_000:150_000]]).drop_columns("c")
    _footer, *pieces = ranges(proxy)
    assert len(pieces) == 4  # a and b are neighbours
    assert sum(map(len, pieces)) == pytest.approx(3 * 8 * len(found), rel=0.01)


def test_row_groups_are_fetched_side_by_side(s3, proxy):
    rows = numbers(200_000)
    storage, file = stored(s3, rows, row_group_size=50_000)
    with fetching.open_base_file(storage, file) as source:
        proxy.cause(only_together(4))
        assert pa.concat_tables(table for _, group in source.groups(["a"], None) for table in group) == rows.select([0])


def test_a_row_group_far_larger_than_the_window_streams_and_is_fetched_once(s3, proxy, monkeypatch):
    monkeypatch.setattr("lakewright.storage.prefetch.PIECE_BYTES", 700_000)
    monkeypatch.setattr("lakewright.storage.prefetch.WINDOW_BYTES", 1_500_000)
    rows = numbers(700_000).select(["a", "b"])
    storage, file = stored(s3, rows, row_group_size=len(rows))
    proxy.requests.clear()
    found = []
    for table in read(storage, file, ["a", "b"]):
        found.append(table)
        assert sum(each.size for each in held()) < file.size / 2
    assert pa.concat_tables(found) == rows
    assert sum(map(len, ranges(proxy)[1:])) == pytest.approx(file.size, rel=0.01)


def test_nested_columns_and_dotted_names_are_fetched_ahead_too(s3, proxy):
    a, b, c, d = (column.chunk(0) for column in numbers(100_000).columns)
    rows = pa.table({"x.y": a, "z": pa.StructArray.from_arrays([b, c], ["p", "q"]), "w": d})
    storage, file = stored(s3, rows)
    proxy.requests.clear()
    assert pa.concat_tables(read(storage, file, ["x.y", "z"])) == rows.drop_columns("w")
    assert len(proxy.requests) == 2


def test_a_reader_outlives_the_one_whose_fetch_it_waited_for(s3, proxy):
    storage, arrived, released = open_storage(s3), threading.Event(), threading.Event()
    storage.touch("a", b"content")
    proxy.cause(lambda _: arrived.set() or (released.wait(PATIENCE) and None), times=1)
    with ThreadPoolExecutor(1) as thread:
        with prefetch(storage, [ByteRange("a", 0, 7)]):
            other = thread.submit(storage.read_range, "a", 1, 3)
            assert arrived.wait(PATIENCE)
        assert other.result(PATIENCE).to_pybytes() == b"ont"
    released.set()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_does_not_wait_for_its_parents_fetch(s3, proxy):
    storage, arrived, ended = open_storage(s3), threading.Event(), threading.Event()
    storage.touch("a", b"content")
    proxy.cause(lambda request: arrived.set() or (ended.wait(PATIENCE) and request.forward()), times=1)
    with prefetch(storage, [ByteRange("a", 0, 7)]) as holding:
        assert arrived.wait(PATIENCE)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(PATIENCE)
                content = storage.read_range("a", 0, 7).to_pybytes()
                holding.close()
                os._exit(int(content != b"content"))
            finally:
                os._exit(2)
        status = os.waitpid(child, 0)[1]
        ended.set()
        assert (status, storage.read_range("a", 0, 7).to_pybytes()) == (0, b"content")


def test_parts_go_up_side_by_side_but_no_more_than_two_while_the_writer_goes_on(s3, proxy, small_parts):
    content, together = os.urandom(3 * small_parts), only_together(2)
    begun = threading.Event()

    def note(request):
        reply = together(request)
        begun.set()
        return reply

    proxy.cause(note, is_part, times=2)
    with open_storage(s3).create("big") as sink:
        sink.write(content)
        assert begun.is_set()  # the third part had to wait
    assert open_storage(s3).get("big") == content


def test_a_part_that_fails_after_the_last_write_fails_the_file(s3, s3_server, proxy, small_parts):
    written = threading.Event()
    proxy.cause(lambda r: written.wait(PATIENCE) and refuse(403, "AccessDenied")(r), is_part, times=1)

    def write():
        with open_storage(s3).create("big") as sink:
            sink.write(bytes(2 * small_parts))
            written.set()

    with pytest.raises(lw.StorageError, match="access is denied"):
        write()
    assert s3_server.keys(s3) == unfinished_uploads(s3_server, s3) == []


def test_a_writer_that_swallows_a_failure_still_makes_no_file(s3, s3_server, proxy, small_parts):
    proxy.cause(refuse(403, "AccessDenied"), lambda request: request.path.endswith("?uploads"))
    with (
        pytest.raises(lw.StorageError, match="denied"),
        open_storage(s3).create("big") as sink,
        suppress(lw.StorageError),
    ):
        sink.write(bytes(2 * small_parts))
    assert s3_server.keys(s3) == []


def test_an_abort_waits_for_the_parts_that_are_under_way(s3, s3_server, proxy, small_parts):
    aborted, events = threading.Event(), []

    def slowly(request):
        if request.method == "DELETE":
            events.append("abort")
            aborted.set()
            return request.forward()
        aborted.wait(0.3)
        reply = request.forward()
        events.append("part")
        return reply

    def write():
        with open_storage(s3).create("big") as sink:
            sink.write(bytes(2 * small_parts))
            raise KeyboardInterrupt

    proxy.cause(slowly, lambda request: "uploadId" in request.path)
    with pytest.raises(KeyboardInterrupt):
        write()
    assert events == ["part", "part", "abort"]
    assert s3_server.keys(s3) == unfinished_uploads(s3_server, s3) == []


def test_a_write_whose_part_is_refused_commits_nothing(s3, proxy, small_parts):
    rows = pa.table({"id": range(1500), "blob": [os.urandom(4096) for _ in range(1500)]})
    table = lw.Table.create(s3, rows.schema, key="id")
    proxy.cause(refuse(507, "XMinioStorageFull"), lambda request: "partNumber=1" in request.path)
    with pytest.raises(lw.StorageError, match="is full"):
        table.bulk_insert(rows)
    assert (list(table.history()), table.scan().count()) == ([], 0)


def test_bodies_that_share_the_link_get_more_time_than_one_alone(s3, proxy, monkeypatch):
    storage = open_storage(s3)
    storage.touch("probed")
    monkeypatch.setattr(s3_client, "_UPLOAD_SECONDS", 0)
    monkeypatch.setattr(s3_client, "_SLOWEST_BYTES_PER_SECOND", 5)
    proxy.cause(lambda _: time.sleep(0.4) or Reply(200))
    with ThreadPoolExecutor(30) as threads:
        list(threads.map(lambda number: storage.touch(str(number), b"x"), range(30)))
    monkeypatch.setattr(s3_client, "_ATTEMPTS", 1)
    with pytest.raises(lw.StorageError, match="does not answer"):
        storage.touch("alone", b"x")


def test_many_files_are_deleted_by_one_request_and_no_other_file_is(s3, s3_server, proxy):
    storage = open_storage(s3)
    doomed = ["<a&b>", " spaced ", "line\rbreak", "bell\x07", "日本"]
    for path in (*doomed, "spaced", "line\nbreak"):
        storage.touch(path)
    proxy.requests.clear()
    storage.delete_all([*doomed, *map(str, range(storage.parallel_calls))])
    assert s3_server.keys(s3) == ["line\nbreak", "spaced"]
    assert Counter(request.verb for request in proxy.requests) == {"POST": 1, "DELETE": 2}


def test_bytes_that_could_not_be_fetched_ahead_are_asked_for_again(s3, proxy):
    storage = open_storage(s3)
    storage.touch("a", b"content")
    proxy.cause(refuse(400, "Outage"), times=1)
    with prefetch(storage, [ByteRange("a", 0, 7)]):
        assert held()[0].request.exception(PATIENCE)
        assert storage.read_range("a", 0, 7) == b"content"


def test_held_bytes_do_not_outlive_their_file(s3):
    storage = open_storage(s3)
    storage.touch("a", b"old")
    with prefetch(storage, [ByteRange("a", 0, 3)]):
        held()[0].request.result(PATIENCE)
        storage.touch("a", b"new")
        assert storage.read_range("a", 0, 3) == b"new"


def test_a_heartbeat_does_not_wait_behind_data(s3, proxy):
    storage, beaten = open_storage(s3), threading.Event()
    storage.touch("a")
    proxy.cause(lambda _: beaten.wait(PATIENCE) and None, lambda request: "Range" in request.headers)
    with prefetch(storage, [ByteRange(str(number), 0, 1) for number in range(100)]):
        storage.touch("heartbeat", b"60")
        assert not any(each.request.done() for each in held())
        beaten.set()
