"""Adoption of a table on S3."""

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.storage import open_storage
from tests.support.foreign import foreign_table
from tests.support.tables import state

pytestmark = pytest.mark.s3


@pytest.mark.parametrize(("version", "lock"), [(6, "InProcessLockProvider"), (9, "StorageBasedLockProvider")])
def test_the_job_is_given_the_shared_lock_only_if_its_hudi_has_it(s3, tmp_path, version, lock):
    schema = pa.schema({"id": pa.int64(), "seq": pa.int64()})
    path, storage = (
        foreign_table(tmp_path, schema, [("1", "", {"id": 1, "seq": 1})], version=version),
        open_storage(s3, None),
    )
    for file in filter(lambda each: each.is_file(), path.rglob("*")):
        storage.touch(str(file.relative_to(path)), file.read_bytes())

    adoption = lw.adopt(s3)
    lw.Table.open(s3).upsert(pa.table({"id": [1, 2], "seq": [2, 2]}))

    assert lock.encode() in storage.get(".hoodie/hoodie.properties")
    assert any("shares no lock" in note for note in adoption.notes) == (version == 6)
    assert state(lw.Table.open(s3)) == [(1, 2), (2, 2)]
    assert not lw.adopt(s3).properties
