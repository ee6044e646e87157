"""What a small commit costs in requests, once its handle has committed before."""

import pytest

import lakewright as lw
from lakewright.project import Project
from tests.support.tables import ORDERS, TABLE_TYPES, batch, order, state

pytestmark = pytest.mark.s3

REGIONS = [f"r{number}" for number in range(30)]


def requests_of(proxy, work):
    proxy.requests.clear()
    work()
    return [f"{each.verb} {each.path}" for each in proxy.requests]


@pytest.fixture(autouse=True)
def _readings_last(monkeypatch):
    """A busy machine must not make the commit read the timeline again."""
    monkeypatch.setattr("lakewright.commit.committer._READING_SECONDS", 600)


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_an_update_and_an_insert_take_ten_requests(proxy, s3_server, type):
    table = lw.Table.create(s3_server.new_url(), ORDERS, key="id", ordering="seq", partition_by="region", type=type)
    table.bulk_insert(batch(*(order(name, 1, region=name) for name in REGIONS)))
    table.upsert(batch(order("r0", 2, region="r0")))
    for key, region in [("r0", "r0"), ("r1", "r1"), ("new", "r1"), ("newer", "r2"), ("new", "r1")]:
        made = requests_of(proxy, lambda: table.upsert(batch(order(key, 3, region=region))))  # noqa: B023
        assert len(made) <= 10, "\n".join(made)
    assert [key for key, seq in state(lw.Table.open(table.location)) if seq == 3] == ["new", "newer", "r0", "r1"]


def test_a_stream_takes_ten_with_its_checkpoint(proxy, s3_server, tmp_path):
    (tmp_path / "lakewright.yaml").write_text(
        f"root: {s3_server.new_url()}\n"
        "tables: {orders: {key: id, ordering: seq, partition_by: region, type: merge_on_read, workload: constant,\n"
        "  commit_interval: 1s, sources: {drops: {files: '*.csv'}}}}"
    )

    def drop(seq, *keys):
        (tmp_path / "part").write_text("id,seq,region\n" + "".join(f"{key},{seq},{key[:2]}\n" for key in keys))
        (tmp_path / "part").rename(tmp_path / f"{seq}.csv")

    with Project.open(tmp_path / "lakewright.yaml") as project:
        commits = project.ingest_many(continuous=True)
        for seq, keys in enumerate([REGIONS[:10], ["r0"], ["r1"], ["r1 new"], ["r0"]]):
            drop(seq, *keys)
            made = requests_of(proxy, lambda: next(commits).instant)
            assert seq < 2 or len(made) <= 10, "\n".join(made)
        commits.close()
        assert len(state(project.table("orders"))) == 11
