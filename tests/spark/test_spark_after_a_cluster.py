"""Hudi goes by a file's name alone, so it would see a second run's files if any stayed."""

import pytest

from tests.execution.doubling import Doubling
from tests.execution.work import changes, create, dataset
from tests.spark.sample import full
from tests.support.tables import canonical

pytestmark = [pytest.mark.spark, full]


def test_spark_reads_a_table_whose_tasks_all_ran_twice(spark, tmp_path):
    far = create(tmp_path / "far", Doubling().executor, type="merge_on_read")
    near = create(tmp_path / "near", type="merge_on_read")
    files = dataset(tmp_path / "input", changes(1), changes(2))
    for table in (far, near):
        table.bulk_insert(files)
        table.upsert(changes(3))
        table.maintenance.compact()
        table.upsert(changes(4))
    expected = near.scan().to_arrow()
    # The last upsert has rewritten the open groups in this process.
    assert any(each.base.parsed.is_task_output for each in far.file_slices())
    assert canonical(spark.read(far.location), expected.schema) == canonical(expected)

    far.maintenance.cluster("status")
    assert canonical(spark.read(far.location), expected.schema) == canonical(expected)
