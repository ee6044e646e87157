"""`S3Storage` against MinIO, and its faults through a proxy."""

import os
import pickle
import time
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lakewright as lw
from lakewright.storage import open_storage
from lakewright.storage.base import LEASE_FILE
from lakewright.storage.committed import open_range
from lakewright.storage.s3.caches import BLOCK_BYTES
from lakewright.storage.s3.storage import PART_BYTES
from tests.s3.proxy import Reply, drop_reply, refuse
from tests.s3.server import BUCKET, KEY, SECRET, free_port, unfinished_uploads
from tests.support.tables import ORDERS, batch, order, state

pytestmark = pytest.mark.s3


@pytest.fixture
def new_client(s3, monkeypatch):
    """One that has probed no bucket, and seen no time."""
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", uuid.uuid4().hex)


def orders_at(url, **settings):
    table = lw.Table.create(url, ORDERS, key="id", ordering="seq", type="merge_on_read", **settings)
    table.upsert(batch(order("a", 1)))
    return table


def assert_no_secret(error, *secrets):
    while error:
        text = "".join(traceback.format_exception_only(error)) + repr(vars(error))
        assert [secret for secret in (KEY, SECRET, *secrets) if secret in text] == []
        error = error.__cause__ or error.__context__


def test_every_spelling_of_a_url_is_one_location(s3):
    storage = open_storage(s3.replace("s3://", "s3a://") + "//")
    storage.touch("a", b"x")
    assert storage.location == s3
    assert pickle.loads(pickle.dumps(storage)).get("a") == open_storage(s3).get("a") == b"x"


def test_storage_options_outrank_the_environment(s3, s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    options = {"key": KEY, "secret": SECRET, "endpoint_url": s3_server.endpoint}
    options["s3_additional_kwargs"] = {"CacheControl": "no-store"}
    assert state(orders_at(s3, storage_options=options)) == [("a", 1)]
    key = f"{s3.rpartition('/')[2]}/.hoodie/hoodie.properties"
    assert s3_server.client.head_object(Bucket=BUCKET, Key=key)["CacheControl"] == "no-store"


def test_a_profile_gives_credentials(s3, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text(f"[lake]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_PROFILE", "lake")
    assert open_storage(s3).put_if_absent("a", b"")


def test_a_listing_has_files_and_folders_but_no_folder_objects(s3, s3_server):
    storage = open_storage(s3)
    storage.make_folder("d")
    storage.make_folder("d/empty")
    assert storage.list("d/empty") == storage.list("missing") == []
    open_storage(s3).touch("d/file", b"abc")
    storage.touch("d-sibling/file")
    empty, file = sorted(storage.list("d"), key=lambda entry: entry.name)
    assert (empty.name, empty.is_folder, file.name, file.is_folder, file.size) == ("empty", True, "file", False, 3)
    assert abs(storage.now() - file.modified) < 30
    storage.delete_folder("d")
    assert s3_server.keys(s3) == ["d-sibling/file"]
    with pytest.raises(FileNotFoundError):
        storage.get("d/file")


def test_more_than_a_page_of_keys_is_listed_and_deleted(s3, s3_server):
    storage, names = open_storage(s3), [f"{n:04}" for n in range(1010)]
    with ThreadPoolExecutor(storage.parallel_calls) as threads:
        list(threads.map(storage.touch, (f"d/{name}" for name in names)))
    assert sorted(entry.name for entry in storage.list("d")) == names
    storage.delete_folder("d")
    assert s3_server.keys(s3) == []


def test_a_key_that_a_batch_could_not_delete_is_an_error(s3, proxy):
    storage = open_storage(s3)
    storage.touch("d/a")
    result = b"<DeleteResult><Error><Key>d/a</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    proxy.cause(
        lambda request: Reply(200, result) if request.method == "POST" else refuse(403, "AccessDenied")(request),
        lambda request: request.method in ("POST", "DELETE"),
    )
    with pytest.raises(lw.StorageError, match=r"d/a.*access is denied"):
        storage.delete_folder("d")


def test_a_key_that_a_batch_was_too_busy_to_delete_is_tried_alone(s3, s3_server, proxy):
    storage = open_storage(s3)
    storage.touch("d/a")
    result = f"<DeleteResult><Error><Key>{s3.split('/', 3)[3]}/d/a</Key><Code>SlowDown</Code></Error></DeleteResult>"
    proxy.cause(lambda _: Reply(200, result.encode()), lambda request: request.method == "POST")
    storage.delete_folder("d")
    assert s3_server.keys(s3) == []


def test_one_of_many_racing_puts_of_equal_content_wins(s3):
    storage = open_storage(s3)
    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(lambda _: storage.put_if_absent("a", b"same"), range(8))) == 1


def test_only_the_current_version_is_replaced(s3):
    storage = open_storage(s3)
    assert storage.get_versioned("a") is None
    first = storage.replace_if_match("a", b"1", None)
    second = storage.replace_if_match("a", b"2", first)
    assert storage.replace_if_match("a", b"3", first) is None
    found = storage.get_versioned("a")
    assert (found.content, found.version) == (b"2", second)


def test_ranges_are_exact_at_every_edge(s3):
    storage, content = open_storage(s3), os.urandom(2 * BLOCK_BYTES + 5)
    storage.touch("a", content)
    for start in (BLOCK_BYTES, 0, BLOCK_BYTES - 1, len(content) - 1, len(content), 4 * BLOCK_BYTES):
        for size in (0, 1, 2, BLOCK_BYTES, 3 * BLOCK_BYTES):
            assert storage.read_range("a", start, size).to_pybytes() == content[start : start + size]
    storage.touch("a", b"")
    assert storage.read_range("a", 0, 1).size == 0


def test_a_range_that_is_read_once_comes_without_the_bytes_around_it(s3, proxy):
    storage, content = open_storage(s3), os.urandom(2 * BLOCK_BYTES)
    storage.touch("a", content)
    assert storage.read_once("a", 1000, 24).to_pybytes() == content[1000:1024]
    assert {name.lower(): value for name, value in proxy.requests[-1].headers.items()}["range"] == "bytes=1000-1023"


def test_a_small_parquet_file_is_read_with_one_request(s3, proxy):
    storage, rows = open_storage(s3), pa.table({"a": range(10_000), "b": range(10_000)})
    with storage.create("a") as sink:
        pq.write_table(rows, sink, row_group_size=2000)
        size = sink.tell()
    proxy.requests.clear()
    for handle in (storage, open_storage(s3)):  # the one that wrote it needs none
        assert pq.ParquetFile(open_range(handle, "a", size)).read() == rows
    assert [request.verb for request in proxy.requests] == ["GET"]


def test_a_large_file_goes_up_in_parts_though_the_last_reply_is_lost(s3, s3_server, proxy):
    storage, content = open_storage(s3), os.urandom(PART_BYTES + 7)
    proxy.cause(drop_reply, lambda request: request.method == "POST" and "uploadId" in request.path, times=1)
    with storage.create("big") as sink:
        sink.write(content)
        assert (sink.tell(), s3_server.keys(s3)) == (len(content), [])
    assert proxy.faults_caused == 1
    assert storage.get("big") == content


@pytest.mark.parametrize("size", [10, PART_BYTES + 1])
def test_a_block_that_raises_leaves_nothing(s3, s3_server, size):
    def write():
        with open_storage(s3).create("big") as sink:
            sink.write(bytes(size))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write()
    assert s3_server.keys(s3) == unfinished_uploads(s3_server, s3) == []


def test_a_refused_part_aborts_the_upload(s3, s3_server, proxy):
    proxy.cause(refuse(507, "XMinioStorageFull"), lambda request: "partNumber" in request.path)
    rows = pa.table({"a": [os.urandom(1024) for _ in range(PART_BYTES // 1000)]})
    with pytest.raises(lw.StorageError, match="is full"), open_storage(s3).create("big") as sink:
        pq.write_table(rows, sink)
    assert s3_server.keys(s3) == unfinished_uploads(s3_server, s3) == []


@pytest.mark.usefixtures("new_client")
def test_the_time_is_the_stores(s3, proxy):
    def an_hour_behind(request):
        reply = request.forward()
        reply.headers["Date"] = formatdate(time.time() - 3600, usegmt=True)
        return reply

    proxy.cause(an_hour_behind)
    assert open_storage(s3).now() == pytest.approx(time.time() - 3600, abs=10)


def cut_short(request):
    reply = request.forward()
    return Reply(reply.status, reply.body[:2], reply.headers)


@pytest.mark.parametrize("fault", [refuse(503, "SlowDown"), refuse(500, "InternalError"), drop_reply, cut_short])
def test_passing_faults_are_retried(s3, proxy, fault):
    storage = open_storage(s3)
    storage.touch("a", b"content")
    proxy.cause(fault, times=2)
    assert (storage.get("a"), proxy.faults_caused) == (b"content", 2)


def test_retries_of_a_failing_store_are_bounded(s3, proxy):
    proxy.cause(refuse(500, "InternalError"))
    with pytest.raises(lw.StorageError, match="InternalError"):
        open_storage(s3).get("a")
    assert 2 < len(proxy.requests) <= 6


@pytest.mark.parametrize("fault", [drop_reply, refuse(409, "ConditionalRequestConflict")])
def test_a_retried_put_wins_by_its_own_token_and_not_by_equal_content(s3, proxy, fault):
    storage = open_storage(s3)
    storage.touch("theirs", b"same")
    for path, wins in (("ours", True), ("theirs", False)):
        proxy.cause(fault, times=1)
        assert storage.put_if_absent(path, b"same") == wins


def takes_lock(request):
    return request.path.endswith(LEASE_FILE) and b'"expired": false' in request.body


def completes(request):
    return request.method == "PUT" and request.path.endswith(".deltacommit")


@pytest.mark.parametrize("when", [takes_lock, completes])
def test_a_write_whose_reply_is_lost_commits_once(s3, proxy, when):
    table = orders_at(s3)
    proxy.cause(drop_reply, when, times=1)
    table.upsert(batch(order("a", 2)))
    assert proxy.faults_caused == 1
    assert state(table) == [("a", 2)]
    assert [each.state for each in table.history()] == ["completed"] * 2


def test_a_renewal_whose_reply_is_lost_keeps_the_lock(s3, proxy):
    class Manual(lw.Clock):
        def every(self, seconds, action):
            self.renew = action
            return lambda: None

    storage, clock, expiry = open_storage(s3), Manual(), orders_at(s3).policy.lock_expiry
    lock = storage.table_lock(clock, expiry)
    assert lock.acquire(0)
    proxy.cause(drop_reply, takes_lock, times=1)
    clock.renew()
    assert proxy.faults_caused == 1
    assert not storage.table_lock(lw.Clock(), expiry).acquire(0)
    lock.publish("proof", b"still ours")
    assert storage.get("proof") == b"still ours"


def test_a_503_on_release_does_not_leave_the_lock_held(s3, proxy):
    table, storage = orders_at(s3), open_storage(s3)
    proxy.requests.clear()

    def releases_after_the_commit(request):
        return b'"expired": true' in request.body and any(map(completes, proxy.requests))

    proxy.cause(refuse(503, "SlowDown"), releases_after_the_commit, times=1)
    table.upsert(batch(order("b", 1)))
    assert proxy.faults_caused == 1
    assert b'"expired": true' in storage.get(LEASE_FILE)
    lw.Table.open(s3).upsert(batch(order("c", 1)))
    assert state(table) == [("a", 1), ("b", 1), ("c", 1)]


@pytest.mark.parametrize("header", ["If-None-Match", "If-Match"])
@pytest.mark.parametrize("flaw", ["ignores", "does not implement"])
def test_a_store_without_conditional_writes_is_read_but_not_written(s3, s3_server, proxy, request, header, flaw):
    def put_regardless(put):
        bucket, key = put.bucket_and_key
        return Reply(200, headers={"ETag": s3_server.client.put_object(Bucket=bucket, Key=key, Body=put.body)["ETag"]})

    orders_at(f"{s3}/old")
    before = s3_server.keys(s3)
    request.getfixturevalue("new_client")
    proxy.cause(put_regardless if flaw == "ignores" else refuse(501, "NotImplemented"), lambda r: header in r.headers)
    table = lw.Table.open(f"{s3}/old")
    for write in (lambda: table.upsert(batch(order("a", 2))), table.maintenance.clean, lambda: orders_at(f"{s3}/new")):
        with pytest.raises(lw.StorageError, match=f"the store {flaw} {header},"):
            write()
    assert state(table) == [("a", 1)]
    assert s3_server.keys(s3) == before


@pytest.mark.usefixtures("new_client")
def test_a_bucket_is_probed_once(s3, proxy):
    open_storage(f"{s3}/one").touch("a")
    assert len(proxy.requests) > 1
    proxy.requests.clear()
    open_storage(f"{s3}/two").touch("a")
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("use", [lw.Table.open, orders_at, lambda url: open_storage(url).get("a")])
def test_a_missing_bucket_is_named_as_such(s3, use):
    with pytest.raises(lw.StorageError, match=r"s3://no-such-bucket/t.*bucket does not exist"):
        use("s3://no-such-bucket/t")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": "hunter2"}, "rejected the credentials"),
        ({"AWS_SECRET_ACCESS_KEY": "hunter2"}, "rejected the credentials"),
        ({"AWS_SESSION_TOKEN": "hunter2"}, "rejected the credentials"),
        ({"AWS_ACCESS_KEY_ID": "hunter2\n"}, "credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials were found"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:{closed}"}, r"endpoint 127.0.0.1:\d+ is unreachable"),
    ],
)
def test_bad_settings_are_explained_without_secrets(s3, monkeypatch, changes, cause):
    for name, value in changes.items():
        monkeypatch.setenv(name, value.format(closed=free_port()))
    with pytest.raises(lw.StorageError, match=cause) as raised:
        lw.Table.open(s3)
    assert_no_secret(raised.value, "hunter2")


def test_a_silent_endpoint_times_out(s3, proxy):
    proxy.cause(lambda _: time.sleep(1))
    with pytest.raises(lw.StorageError, match=r"Timeout.*does not answer"):
        lw.Table.open(s3, storage_options={"config_kwargs": {"read_timeout": 0.05}})


def test_a_reply_that_quotes_a_secret_is_not_passed_on(s3, proxy):
    proxy.cause(refuse(403, "SignatureDoesNotMatch", SECRET))
    with pytest.raises(lw.StorageError) as raised:
        lw.Table.open(s3)
    assert_no_secret(raised.value)


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("s3://me:hunter2@lake/t", None, "no credentials"),
        ("s3a://me:hunter2/x@lake/t", None, "no credentials"),
        ("s3://lake/t?secret=hunter2", None, "no credentials"),
        ("s3://", None, "bucket name"),
        ("s3://lake/../t", None, "bucket name"),
        ("s3://lake/t", {"secrit": "hunter2"}, "storage_options given: secrit"),
    ],
)
def test_a_bad_url_or_option_is_refused_without_quoting_it(s3, url, options, cause):
    with pytest.raises(lw.ConfigError, match=cause) as raised:
        lw.Table.open(url, storage_options=options)
    assert_no_secret(raised.value, "hunter2")


@pytest.mark.parametrize("refused", [".log.", ""], ids=["data", "everything"])
def test_a_full_store_leaves_the_table_as_it_was(s3, s3_server, proxy, refused):
    table = orders_at(s3)
    before = s3_server.keys(s3)
    proxy.cause(refuse(507, "XMinioStorageFull"), lambda request: request.method == "PUT" and refused in request.path)
    with pytest.raises(lw.StorageError, match=r"store is full\. Free"):
        table.upsert(batch(order("a", 2)))
    # A marker stays for an upload that might yet land, until the next rollback.
    assert (state(table), [key for key in s3_server.keys(s3) if "MARKERS.type" not in key]) == ([("a", 1)], before)
    proxy.heal()
    table.upsert(batch(order("a", 3)))
    table.maintenance.rollback()
    assert open_storage(s3).list(".hoodie/.temp") == []
    assert state(table) == [("a", 3)]
