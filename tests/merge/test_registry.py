"""A new merge rule is one module and one registration. This module is such a rule."""

import pytest

import lakewright as lw
from lakewright.config.merge_rules import MERGE_RULES, MergeRuleSpec
from lakewright.merge.precedence import first_rows
from lakewright.merge.record_merger import RecordMerger
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state


class FirstOfEachBatch(RecordMerger):
    def merge(self, versions, conformer):
        first = first_rows(versions.positions[versions.is_incoming], versions.keys, versions.key_count)
        return versions.result(first, first >= 0)


@pytest.mark.parametrize("type", TABLE_TYPES)
def test_a_registered_rule_is_a_setting_that_writes_reads_and_compactions_follow(tmp_path, monkeypatch, type):
    with pytest.raises(lw.ConfigError, match="should be event_time, commit_time, partial, first_wins or"):
        create_orders(tmp_path, type, merge="first_of_batch")
    monkeypatch.setitem(MERGE_RULES, "first_of_batch", MergeRuleSpec(f"{__name__}:FirstOfEachBatch"))

    table = create_orders(tmp_path, type, merge="first_of_batch")
    table.upsert(batch(order("a", 5), order("a", 9), order("b", 5)))
    lw.Table.open(table.location).upsert(batch(order("a", 1), order("a", 7)))
    assert state(table) == [("a", 1), ("b", 5)]
    table.maintenance.compact()
    assert state(table) == [("a", 1), ("b", 5)]
