"""The `all_versions` view, and `explain`."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest

import lakewright as lw
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state


def verdicts(explanation):
    return [(version.kind, version.ordering.get("seq"), version.outcome) for version in explanation.versions]


def test_all_versions_has_each_stored_version_once_until_cleaning(tmp_path):
    table = create_orders(tmp_path)
    table.bulk_insert(batch(order("a", 10), order("b", 10)))
    for seq in (30, 20):
        table.upsert(batch(order("a", seq)))
    stored = [("a", 10), ("a", 20), ("a", 30), ("b", 10)]
    assert state(table, view="all_versions") == stored
    table.maintenance.compact()
    assert state(table, view="all_versions") == stored
    table.maintenance.clean(retain_commits=1)
    assert state(table, view="all_versions") == [("a", 30), ("b", 10)]


def test_all_versions_shows_a_logged_delete_with_its_key_and_commit(tmp_path):
    table = create_orders(tmp_path, key=["id", "status"])
    table.upsert(batch(order("a:b", 1, status="")))
    commit = table.delete(pa.table({"id": ["a:b"], "status": [""], "seq": [2]}))
    columns = ["id", "status", "seq", "region", "deleted", "_is_delete", "_hoodie_commit_time"]
    assert state(table, columns, view="all_versions", where="seq > 1") == [
        ("a:b", "", 2, "eu", True, True, commit.requested)
    ]


def test_explain_says_which_version_won_and_why_the_read_optimized_view_differs(tmp_path):
    table = create_orders(tmp_path)
    commits = [table.upsert(batch(order("a", seq), order("other", seq))) for seq in (10, 30, 20)]

    explanation = table.explain("a")

    assert verdicts(explanation) == [("base", 10, "lost"), ("log", 30, "won"), ("log", 20, "lost")]
    assert [version.instant for version in explanation.versions] == [commit.requested for commit in commits]
    assert [version.file for version in explanation.versions] == [file.path for file in table.file_slices()[0].files]
    assert explanation.rows == (explanation.winner.row,) == (order("a", 30),)
    assert "highest ordering value" in explanation.reason
    assert "arrived late" in explanation.versions[2].reason
    assert explanation.read_optimized_rows == (order("a", 10),)
    assert "until compaction" in explanation.read_optimized_reason

    table.maintenance.compact()
    explanation = table.explain("a")
    assert (explanation.winner.kind, explanation.winner.instant) == ("base", commits[1].requested)
    assert explanation.read_optimized_reason == "the same as the snapshot."


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_explain_finds_the_tombstone_when_nothing_else_is_left(tmp_path, type):
    table = create_orders(tmp_path, type)
    table.upsert(batch(order("a", 1)))
    commit = table.upsert(batch(order("a", 2, deleted=True)))
    assert f"deleted by {commit.requested} with seq=2" in table.explain("a").reason
    table.maintenance.compact()
    table.maintenance.clean(retain_commits=1)
    assert verdicts(table.explain("a")) == [("tombstone", 2, "won")]
    assert "no file holds it" in table.explain("unknown").reason


def test_explain_follows_a_move(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1, region="eu")))
    table.upsert(batch(order("a", 2, region="us")))
    explanation = table.explain("a")
    assert verdicts(explanation) == [("base", 1, "lost"), ("log", 2, "superseded"), ("base", 2, "won")]
    assert len(explanation.read_optimized_rows) == 2


def test_a_composite_key_is_a_tuple_a_dict_or_hudis_text(tmp_path):
    at = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
    rows = pa.table({"n": [7, 8], "at": [at, at]})
    table = lw.Table.create(tmp_path / "t", rows.schema, key=["n", "at"])
    table.upsert(rows)
    for key in ((7, at), {"at": at, "n": 7}, "n:7,at:1000000", ("7", "1970-01-01T00:00:01Z")):
        assert table.explain(key).rows == ({"n": 7, "at": at},)
    for key in (7, "7", {"n": 7}, ("seven", at)):
        with pytest.raises(lw.ConfigError, match="n:VALUE,at:VALUE"):
            table.explain(key)


def test_rows_that_an_overwrite_replaced_are_evidence_until_cleaning(tmp_path):
    table = create_orders(tmp_path)
    table.upsert(batch(order("a", 1)))
    overwrite = table.insert_overwrite(batch(order("b", 1)))
    assert state(table, view="all_versions") == [("a", 1), ("b", 1)]
    version, tombstone = table.explain("a").versions
    assert (version.outcome, overwrite.requested in version.reason, tombstone.outcome) == ("superseded", True, "won")


def test_explain_shows_a_time_that_python_cannot_hold(tmp_path):
    rows = pa.table({"id": [1], "at": pa.array([253402300800 * 10**6], pa.timestamp("us"))})
    table = lw.Table.create(tmp_path / "t", rows.schema, key="id")
    table.upsert(rows)
    assert table.explain(1).rows[0]["at"].startswith("10000-01-01")
