"""Spark reads, and goes on from, a table that was loaded in one pass and whose open group has been refilled."""

import os

import pytest

from tests.spark.judge import REFERENCE, RELEASES
from tests.spark.sample import full
from tests.support.tables import ORDERS, batch, canonical, create_orders, order, state

pytestmark = pytest.mark.spark
OTHERS = sorted(set(RELEASES) - {REFERENCE})


@pytest.mark.parametrize("judge", [REFERENCE, *(pytest.param(name, marks=full) for name in OTHERS)], indirect=True)
def test_spark_reads_and_upserts_after_a_base_file_and_a_log_of_one_commit(judge, tmp_path):
    def assert_spark_agrees():
        assert canonical(judge.read(table.location), ORDERS) == canonical(table.scan().to_arrow())

    table = create_orders(tmp_path, version=RELEASES[judge.release].table_version, memory_budget=2**16)
    table.bulk_insert(batch(*(order(f"k{n}", 1, os.urandom(16).hex()) for n in range(1000)), order("k0", 2)))
    table.upsert(batch(order("k1", 2), order("b", 5), order("c", 5), order("d", 5)))
    table.upsert(batch(order("b", 6), order("d", 6, deleted=True)))
    before = table.history()[-1]
    refill = table.upsert(batch(order("b", 4), order("c", 7), order("e", 1)))

    (open_group,) = (each for each in table.file_slices() if each.instant == refill.requested)
    assert [log.instant for log in open_group.logs] == [refill.requested]
    assert_spark_agrees()
    past = judge.read(table.location, as_of=before.requested)
    assert canonical(past, ORDERS) == canonical(table.scan(as_of=before.requested).to_arrow())

    judge.write(table.location, batch(order("b", 5, "late"), order("e", 9)), options={"hoodie.table.name": "orders"})
    assert state(table, where="id < 'k'") == [("b", 6), ("c", 7), ("e", 9)]
    assert_spark_agrees()
