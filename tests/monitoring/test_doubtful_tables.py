"""A check fails at once when a source has stopped, or when rows may be wrong and nothing can tell."""

import pytest

from lakewright.errors import DataError
from lakewright.ingest.positions import move_source
from lakewright.project import Project
from tests.ingest.conftest import Shop
from tests.support.outsider import Outsider


@pytest.fixture
def shop(tmp_path):
    (shop := Shop(tmp_path)).configure(initial_load=None)
    return shop


def failing(shop):
    with Project.open(shop.folder) as project:
        return {name: result.cause for name, result in project.monitor.check("orders").failing.items()}


def ingest(shop):
    with Project.open(shop.folder) as project:
        list(project.ingest("orders"))


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_source_that_has_stopped_is_red_at_once(shop, is_mended):
    shop.feed("id,seq\n1,1\n")
    assert failing(shop) == {}
    bad = shop.put("changes/1.csv", 'id,seq\n2,"1\n')
    with pytest.raises(DataError):
        ingest(shop)
    assert "changes/1.csv" in failing(shop)["freshness"]
    if is_mended:
        bad.write_text("id,seq\n2,1\n")
        ingest(shop)
    else:
        bad.unlink()
        assert failing(shop) == {}
    shop.put("changes/2.csv", "id,seq\n3,1\n")
    assert failing(shop) == {}


@pytest.mark.parametrize("remark", ["", "A"])
def test_an_old_value_that_may_have_been_kept_over_a_null_is_red_until_it_is_checked(shop, remark):
    sources = {name: {"files": f"changes/{name}*"} for name in "ab"}
    shop.configure(initial_load=None, sources=sources)
    files = {"a1": "note\n1,1,a", "b1": f"remark\n1,2,{remark}\n2,1,B", "a2": "note\n3,1,c"}
    for name, rows in files.items():
        shop.put(f"changes/{name}.csv", f"id,seq,{rows}\n")
        shop.ingest()
    shop.configure(initial_load=None, sources=sources, renamed={"note": "remark"})
    shop.ingest()
    if not remark:
        assert "old values were kept over nulls" in failing(shop)["vanished_columns"]
        shop.put("changes/b2.csv", "id,seq,remark\n1,2,\n")
        shop.ingest()
        move_source(shop.config, "b", "checked")
    assert (shop.column("remark"), failing(shop)) == ([remark or None, "B", "c"], {})


def test_a_write_that_another_engine_took_from_under_the_checkpoint_is_red_until_it_is_taken_again(shop):
    shop.configure(initial_load=None, partition_by="p")
    shop.feed("id,seq,p\n1,1,a\n", "id,seq,p\n2,1,b\n", "id,seq,p\n3,1,c\n")
    Outsider(shop.table).roll_back(shop.table.history()[1])
    assert shop.column("id") == [1, 3]
    for _ in range(2):
        assert "Another engine rolled back the write" in failing(shop)["outside_writer"]
    move_source(shop.config, "drops", "earliest")
    shop.ingest()
    assert (shop.column("id"), failing(shop)) == ([1, 2, 3], {})
