import itertools
import threading
from contextlib import closing

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.ingest.sink import TableSink
from lakewright.project.project import Project
from lakewright.sources.kafka import memory
from lakewright.sources.read_ahead import READING_THREAD

COUNT = 12
EACH_ONCE = [(id, 1) for id in range(COUNT)]


@pytest.fixture
def reads(topic, monkeypatch):
    """Gives each read's first offset, and whether it was made ahead. Any backlog is large enough for that."""
    found, assign, cores = [], topic.assign, pa.cpu_count()

    def noting(places):
        found.append((places[0].offset, threading.current_thread().name.startswith(READING_THREAD)))
        assign(places)

    monkeypatch.setattr(topic, "assign", noting)
    monkeypatch.setattr(memory, "_LEAST_TO_OVERLAP", 0)
    pa.set_cpu_count(2)
    yield found
    pa.set_cpu_count(cores)
    assert not reading_threads()


@pytest.fixture
def project(orders, topic):
    """Its table counts each message, so one that is taken twice shows."""
    orders.configure("json", source={"max_batch_rows": 4}, merge="partial", strategies={"n": "increment"})
    for id in range(COUNT):
        topic.send({"id": id, "n": 1})
    with Project.open(orders.folder) as project:
        yield project


def reading_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(READING_THREAD)]


def wait_for_reads():
    while threads := reading_threads():
        threads[0].join()


@pytest.mark.parametrize("ingest", [lambda it: it.ingest("orders"), lambda it: it.ingest_many()], ids=["one", "many"])
def test_a_backlog_is_read_once_and_ahead_of_its_commits(project, orders, reads, ingest):
    assert [batch.rows for batch in ingest(project)] == [4, 4, 4]
    # The third is read ahead only if the first batch's memory is free by then.
    assert (reads[:2], [offset for offset, _ in reads[2:]]) == ([(0, False), (4, True)], [8])
    assert orders.rows("id", "n") == EACH_ONCE


def test_small_batches_are_not_read_ahead(project, reads, monkeypatch):
    monkeypatch.setattr(memory, "_LEAST_TO_OVERLAP", 1 / 32)
    list(project.ingest("orders"))
    assert reads == [(0, False), (4, False), (8, False)]


def test_a_batch_is_dropped_if_the_checkpoint_was_moved(project, orders, reads):
    running = project.ingest("orders")
    next(running)
    wait_for_reads()
    project.sources("orders").move("0:6")
    list(running)
    assert reads == [(0, False), (4, True), (6, False), (10, True)]
    assert orders.rows("id", "n") == EACH_ONCE[:4] + EACH_ONCE[6:]


def test_a_batch_is_dropped_if_another_run_took_it(project, orders, reads):
    running = project.ingest("orders")
    next(running)
    wait_for_reads()
    assert len(orders.ingest()) == 2
    assert (list(running), orders.rows("id", "n")) == ([], EACH_ONCE)


def test_a_batch_is_dropped_if_the_commit_before_it_is_tried_again(project, orders, reads, monkeypatch):
    commit, attempts = TableSink.commit, itertools.count(1)

    def failing(*arguments):
        if next(attempts) == 2:
            wait_for_reads()
            raise lw.WriteConflictError("another write came first")
        return commit(*arguments)

    monkeypatch.setattr(TableSink, "commit", failing)
    list(project.ingest("orders"))
    assert (reads[2:], orders.rows("id", "n")) == ([(8, True), (4, False), (8, True)], EACH_ONCE)


def test_a_read_ahead_that_fails_is_made_again(project, orders, topic, reads, monkeypatch):
    consume = topic.consume

    def failing(count, timeout):
        if reads[-1][1]:
            raise lw.StorageError("the broker is down")
        return consume(count, timeout)

    monkeypatch.setattr(topic, "consume", failing)
    list(project.ingest("orders"))
    assert (reads[1:3], orders.rows("id", "n")) == ([(4, True), (4, False)], EACH_ONCE)


def test_a_run_that_is_closed_does_not_wait_for_a_silent_broker(project, orders, topic, reads, monkeypatch):
    consume = topic.consume

    def silent_when_ahead(count, timeout):
        return (threading.Event().wait(timeout) or []) if reads[-1][1] else consume(count, timeout)

    monkeypatch.setattr(topic, "consume", silent_when_ahead)
    monkeypatch.setattr(topic, "timeout", 3600)
    with closing(project.ingest("orders")) as running:
        next(running)
        assert reading_threads()
    assert (reading_threads(), orders.offsets) == ([], [4, 0, 0])


@pytest.mark.parametrize(
    ("held", "is_size_set", "has_room"),
    [([1], False, True), ([1], True, False), ([0.5], True, True), ([3], False, False), ([0.2, 0.2], False, False)],
)
def test_a_batch_is_read_ahead_only_within_the_shared_memory(held, is_size_set, has_room):
    shared = memory.BatchMemory()
    reservations = [shared.reserve() for _ in held]
    for reservation, fraction in zip(reservations, held, strict=True):
        reservation.fraction = fraction
    assert shared.has_room_ahead(is_size_set) == has_room
