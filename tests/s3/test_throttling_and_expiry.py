"""A store that asks us to slow down is waited for, and credentials that expire are renewed."""

import json
import math
import signal
import time
import uuid

import pytest

import lakewright as lw
from lakewright.errors import LockLostError
from lakewright.storage import lease, open_storage, throttling
from lakewright.storage.base import LEASE_FILE
from lakewright.storage.prefetch import ByteRange, prefetch
from lakewright.storage.s3 import client
from tests.cli.test_processes import started
from tests.control.clocks import wait_until
from tests.s3.proxy import refuse
from tests.s3.server import KEY, SECRET
from tests.s3.test_storage import completes, orders_at, takes_lock
from tests.support.tables import batch, order, state

pytestmark = pytest.mark.s3

SLOW_DOWN = refuse(503, "SlowDown")


@pytest.fixture(autouse=True)
def _short_pauses_and_fresh_patience(monkeypatch):
    monkeypatch.setattr(client, "LONGEST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(lease, "LONGEST_BACKOFF_SECONDS", 0.01)
    monkeypatch.setattr(throttling.patience, "_ended_at", -math.inf)


def writes_a_log(request):
    return request.method == "PUT" and ".log." in request.path and ".marker" not in request.path


@pytest.mark.parametrize("when", [lambda request: True, takes_lock, writes_a_log, completes])
def test_a_write_outlasts_long_throttling_and_commits_once(s3, proxy, when):
    table = orders_at(s3)
    proxy.cause(SLOW_DOWN, when, times=60)

    table.upsert(batch(order("a", 2)))

    assert proxy.faults_caused == 60
    assert state(table) == [("a", 2)]
    assert [instant.state for instant in table.history()] == ["completed"] * 2


def test_a_lease_that_was_throttled_runs_from_when_it_was_written(s3, proxy):
    storage, expiry = open_storage(s3), orders_at(s3).policy.lock_expiry
    proxy.cause(lambda request: time.sleep(0.05) or SLOW_DOWN(request), takes_lock, times=60)

    lock = storage.table_lock(lw.Clock(), expiry)
    assert lock.acquire(0)

    seconds_left = json.loads(storage.get(LEASE_FILE))["validUntil"] / 1000 - storage.now()
    lock.release()
    assert seconds_left > expiry.total_seconds() - 2


def test_a_holder_that_loses_the_lease_while_throttled_publishes_nothing(s3, s3_server, proxy):
    storage, expiry = open_storage(s3), orders_at(s3).policy.lock_expiry
    lock = storage.table_lock(lw.Clock(), expiry)
    assert lock.acquire(0)

    def throttle_while_another_takes_over(request):
        bucket, key = request.bucket_and_key
        theirs = json.dumps({"owner": "another", "validUntil": 2**50, "expired": False})
        s3_server.client.put_object(Bucket=bucket, Key=key, Body=theirs.encode())
        return SLOW_DOWN(request)

    proxy.cause(throttle_while_another_takes_over, takes_lock, times=20)
    with pytest.raises(LockLostError):
        lock.publish("late", b"content")

    lock.release()
    assert storage.get_versioned("late") is None


@pytest.mark.parametrize("when", [lambda request: True, takes_lock, lambda request: ".log." in request.path])
def test_endless_throttling_is_waited_for_only_once(s3, proxy, monkeypatch, when):
    table = orders_at(s3)
    monkeypatch.setattr(throttling, "PATIENCE_SECONDS", 2)
    proxy.cause(SLOW_DOWN, when)
    began = time.monotonic()

    with pytest.raises(lw.StorageError, match=r"SlowDown.*overloaded.*again later"):
        table.upsert(batch(order("a", 2)))

    assert 2 <= time.monotonic() - began < 4
    proxy.heal()
    table.upsert(batch(order("b", 1)))
    assert state(table) == [("a", 1), ("b", 1)]


@pytest.fixture
def one_at_a_time(s3, proxy, monkeypatch):
    """Give a storage that holds the files `first` and `second`, and transfers one large body or range at a time."""
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", uuid.uuid4().hex)  # A new setting makes a new client.
    monkeypatch.setattr(client, "_BULK_AT_ONCE", 1)
    storage = open_storage(s3)
    storage.touch("first", b"1")
    storage.touch("second", b"2")
    return storage


def test_time_in_the_queue_uses_up_no_retries(one_at_a_time, proxy, monkeypatch):
    monkeypatch.setattr(client, "_RETRY_SECONDS", 0.5)

    def fail(request):
        if request.path.endswith("/first"):
            time.sleep(0.7)
        return refuse(500, "InternalError")(request)

    proxy.cause(fail, lambda request: "Range" in request.headers, times=2)

    with prefetch(one_at_a_time, [ByteRange("first", 0, 1)]):
        assert one_at_a_time.read_range("second", 0, 1).to_pybytes() == b"2"


def test_a_lease_that_holds_a_large_commit_does_not_wait_behind_throttled_data(one_at_a_time, proxy, monkeypatch):
    monkeypatch.setattr(throttling, "PATIENCE_SECONDS", 5)
    proxy.cause(SLOW_DOWN, lambda request: request.path.endswith("/first"))
    began = time.monotonic()

    with prefetch(one_at_a_time, [ByteRange("first", 0, 1)]):
        assert one_at_a_time.replace_if_match(LEASE_FILE, bytes(100_000), None)

    assert time.monotonic() - began < 4


@pytest.mark.parametrize("when", [takes_lock, writes_a_log, completes])
def test_a_write_survives_one_expired_token(s3, proxy, when):
    table = orders_at(s3)
    proxy.cause(refuse(400, "ExpiredToken"), when, times=1)

    table.upsert(batch(order("a", 2)))

    assert (proxy.faults_caused, state(table)) == (1, [("a", 2)])


def test_expired_credentials_are_looked_up_again(s3, proxy, tmp_path, monkeypatch):
    def log_in(key):
        (tmp_path / "credentials").write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    def expire(request):
        log_in(KEY)
        return refuse(400, "ExpiredToken")(request)

    log_in("stale")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    proxy.cause(expire, lambda request: "Credential=stale/" in request.headers["Authorization"])

    assert open_storage(s3).list("") == []
    assert proxy.faults_caused == 1


def test_credentials_that_stay_expired_are_named_as_the_cause(s3, proxy):
    proxy.cause(refuse(400, "ExpiredToken"))
    with pytest.raises(lw.StorageError, match="expired, and no newer ones were found"):
        open_storage(s3).get("a")
    assert len(proxy.requests) == 3


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_wait_of_every_thread(s3, proxy, sent):
    table = orders_at(s3, partition_by="region")
    table.upsert(batch(order("b", 1, region="us")))
    table.upsert(batch(order("a", 2), order("b", 2, region="us")))
    proxy.cause(SLOW_DOWN, lambda request: request.method == "PUT" and request.path.endswith(".parquet"))

    with started("compact", s3) as compaction:
        wait_until(lambda: proxy.faults_caused > 2)
        compaction.send_signal(sent)
        assert compaction.wait(30) == 128 + sent

    proxy.heal()
    assert table.maintenance.compact().slices == 2
