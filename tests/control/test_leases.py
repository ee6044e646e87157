import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta

import pytest
import sqlalchemy as sa

from lakewright.clock import Clock
from lakewright.control import models
from lakewright.control.leases import TableLeases
from lakewright.errors import BusyError, RetryableError
from tests.control.clocks import wait_until

HOUR = timedelta(hours=1)


def never_waits(message):
    pytest.fail(f"unexpected wait: {message}")


@pytest.fixture
def orders(database, clock):
    """Renewals come every five real seconds, so to the stepped clock a holder looks dead."""
    return TableLeases(database, "orders", "/lake/orders", clock)


def test_the_reason_for_a_pause_cannot_forge_a_line_of_a_log(orders, clock):
    orders.pause_by_hand("ann: repairs\nERROR forged", clock.now() + timedelta(hours=1), never_waits)

    assert orders.paused_by() == r"ann: repairs\nERROR forged"


def test_writers_do_not_wait_for_each_other(orders, database):
    with orders.writing("load", never_waits), orders.writing("ingest", never_waits), database.transaction() as db:
        assert len(db.execute(models.writers.select()).all()) == 2


def test_a_writer_waits_until_the_pause_is_released(orders, clock):
    with ExitStack() as window:
        window.enter_context(orders.paused("window 'nightly'", clock.now() + HOUR, never_waits))
        waits = []

        with orders.writing("ingest", lambda message: (waits.append(message), window.close())):
            assert orders.paused_by() is None

    assert [wait.partition(" (")[0] for wait in waits] == ["Waiting for window 'nightly'"]
    assert clock.seconds_passed < 1


def test_a_window_stops_new_writers_while_it_waits_for_one_under_way(orders, clock):
    with ExitStack() as writer:
        writer.enter_context(orders.writing("ingest", never_waits))
        paused_while_draining = []

        def finish_the_write(message):
            paused_while_draining.append(orders.paused_by() is not None)
            writer.close()

        with orders.paused("window", clock.now() + HOUR, finish_the_write):
            assert paused_while_draining == [True]


def test_a_pause_taken_just_after_a_writer_looked_still_stops_that_writer(database, orders, clock):
    with ExitStack() as window:

        class PausesAtTheWorstMoment(Clock):
            def new_id(self):
                # A writer draws its token after it found no pause, and before it enters its lease.
                if not waits:
                    window.enter_context(orders.paused("window", clock.now() + HOUR, never_waits))
                return super().new_id()

        waits = []
        writer = TableLeases(database, "orders", "/lake/orders", PausesAtTheWorstMoment())
        with writer.writing("ingest", lambda message: (waits.append(message), window.close())):
            assert len(waits) == 1


def test_a_pause_is_released_when_its_block_fails(orders, clock):
    with pytest.raises(ZeroDivisionError), orders.paused("window", clock.now() + HOUR, never_waits):
        raise ZeroDivisionError

    assert orders.paused_by() is None


def test_a_pause_of_one_table_leaves_its_namesake_in_another_project_alone(database, orders, clock):
    with orders.paused("window", clock.now() + HOUR, never_waits):
        assert TableLeases(database, "orders", "/other/orders", clock).paused_by() is None


def test_a_stalled_window_is_passed_after_30_seconds_and_cannot_commit_then(orders, clock):
    with orders.paused("window", clock.now() + HOUR, never_waits) as verify:
        with orders.writing("ingest", lambda message: None):
            assert clock.seconds_passed == 30

        with pytest.raises(RetryableError, match="expired"):
            verify()
        assert orders.paused_by() is None


def test_a_slow_window_keeps_a_pause_that_nobody_passed(orders, clock):
    with orders.paused("window", clock.now() + HOUR, never_waits) as verify:
        clock.sleep(300)
        verify()

        assert orders.paused_by() is not None


def test_a_dead_writer_holds_a_window_up_for_30_seconds(orders, clock):
    with orders.writing("ingest", never_waits), orders.paused("window", clock.now() + HOUR, lambda message: None):
        assert clock.seconds_passed == 30


def test_a_pause_ends_with_its_window_though_it_is_renewed(orders, clock):
    with orders.paused("window", clock.now() + timedelta(seconds=10), never_waits) as verify:
        clock.sleep(9)
        verify()
        clock.sleep(1)

        assert orders.paused_by() is None
        with pytest.raises(RetryableError, match="longer `duration`"):
            verify()


def test_a_second_window_gives_up_at_its_own_end_and_leaves_the_first_its_pause(orders, clock):
    with orders.paused("window 'first'", clock.now() + HOUR, never_waits) as verify:
        second = orders.paused("window 'second'", clock.now() + timedelta(seconds=5), lambda message: None)
        with pytest.raises(BusyError, match="in use by window 'first'"), second:
            pytest.fail("two windows hold one table")

        verify()


def test_a_thread_renews_a_pause(database, clock):
    orders = TableLeases(database, "orders", "/lake/orders", clock, lease_time=timedelta(seconds=0.1))

    def expires_at():
        with database.transaction() as connection:
            return connection.scalar(sa.select(models.pauses.c.expires_at))

    with orders.paused("window", clock.now() + HOUR, never_waits):
        clock.sleep(60)
        wait_until(lambda: expires_at() > clock.now())

        assert orders.paused_by() is not None


def test_racing_windows_and_writers_never_overlap(database):
    class Hurried(Clock):
        def sleep(self, seconds):
            time.sleep(0.002)

    clock = Hurried()
    orders = TableLeases(database, "orders", "/lake/orders", clock)
    inside, seen = [], set()

    def work(role):
        for _ in range(10):
            is_writer = role == "writer"
            with orders.writing(role, str) if is_writer else orders.paused(role, clock.now() + HOUR, str):
                inside.append(role)
                time.sleep(0.005)
                seen.add(tuple(inside))
                inside.remove(role)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, ["writer", "window", "writer", "window"]))

    assert {company for company in seen if "window" in company} == {("window",)}
