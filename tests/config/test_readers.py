"""`readers` in the project file."""

import pyarrow as pa
import pytest

import lakewright as lw
from lakewright.config.project import load_project
from tests.catalog.lake import Lake, orders


@pytest.fixture
def lake(tmp_path):
    return Lake(tmp_path, None)


@pytest.mark.parametrize(
    ("readers", "version"),
    [([], 9), ("hudi-rs", 9), (["hudi-rs", "glue-5.1"], 8), (["emr-7.11", "athena", "trino"], 6), (["daft"], 6)],
)
def test_a_new_table_has_the_newest_version_that_all_its_readers_read(lake, readers, version):
    lake.configure(top={"readers": readers})
    contract = load_project(lake.file).tables["orders"].contract
    assert (contract.version, contract.type) == (version, "copy_on_write")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"readers": ["hudi-rs", "athena", "trino"], "version": 8}, "version: athena and trino cannot read version 8"),
        ({"readers": ["athena", "daft"], "type": "merge_on_read"}, "type: daft cannot read merge-on-read"),
        ({"readers": "athena", "ordering": ["a", "b"]}, "readers: athena cannot .* version 6 holds one ordering field"),
        ({"readers": ["atena"]}, "should be 'athena', 'trino'"),
    ],
)
def test_what_a_reader_cannot_read_is_refused_by_name(lake, settings, problem):
    lake.configure(**settings)
    with pytest.raises(lw.ConfigError, match=problem):
        load_project(lake.file)


@pytest.mark.slow
def test_a_reader_of_base_files_alone_is_told_what_it_will_see(lake, caplog):
    lake.configure(readers=["athena", "trino"], type="merge_on_read")
    lake.ingest(orders("eu"))
    assert "merge-on-read, so trino will see only the read-optimized view" in caplog.text


@pytest.mark.slow
def test_a_table_keeps_its_version_when_its_readers_change(lake):
    lake.configure(top={"readers": ["athena"]}, readers=["glue-5.1"])
    lake.ingest(orders("eu"))
    lake.configure()
    lake.ingest(orders("us"))
    assert (lake.table.contract.version, lake.table.scan().count()) == (8, 2)
    with lake.open() as project:
        assert not project.migrate("orders", dry_run=True).changes

    lake.configure(readers=["athena"])
    with pytest.raises(lw.ContractError, match=r"keeps its version, but athena cannot read version 8.* migrate orders"):
        lake.ingest(orders("asia"))
    with lake.open() as project:
        assert lw.Table.open(project.migrate("orders").destination).contract.version == 6


@pytest.mark.parametrize(("created", "now"), [(["hudi-rs"], ["hudi-rs"]), (["athena"], [])])
def test_times_with_no_zone_are_stored_in_utc_for_a_reader_or_a_version_that_needs_it(lake, created, now):
    noon = pa.array([1_750_000_000_000_000], pa.timestamp("us"))
    lake.configure(readers=created)
    lake.ingest(orders("eu", first=noon))
    lake.configure(readers=now)
    lake.ingest(orders("eu", seq=2, first=noon, later=noon))
    stored = lake.table.scan().to_arrow()
    assert stored["first"] == stored["later"] == pa.chunked_array([noon.cast(pa.timestamp("us", "UTC"))])


def test_a_declared_time_with_no_zone_is_refused_for_a_reader_that_lacks_it(lake):
    lake.configure(readers=["hudi-rs"], columns={"noon": "timestamp_ntz"})
    with pytest.raises(lw.ContractError, match="'noon', but hudi-rs cannot read a timestamp with no zone"):
        lake.ingest(orders("eu").append_column("noon", pa.array(["2026-03-01 12:00:00"])))
    assert not (lake.folder / "lake").exists()
