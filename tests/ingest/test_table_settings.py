from datetime import timedelta

import pytest

from lakewright import Table
from lakewright.errors import ConfigError, ContractError
from lakewright.ingest.loop import ingest_table
from lakewright.ingest.sink import TableSink
from lakewright.ingest.validation import check_table

RULE = """
import lakewright

class Keep(lakewright.MergeRule):
    def merge(self, older, newer):
        return {}

class Other(Keep):
    pass

class Plain:
    pass
"""


def change(shop, *files):
    for text in files:
        shop.put(f"changes/{len(list(shop.folder.glob('changes/*')))}.csv", text)
        (batch,) = ingest_table(TableSink(shop.config))
    return batch.instant.summary


def test_a_partial_update_needs_neither_every_column_nor_the_partition(shop):
    shop.configure(merge="partial", strategies={"visits": "increment"}, partition_by="day(created)")
    change(shop, "id,seq,created,Visits,name\n1,1,2026-03-01 10:00,1,a\n", "id,seq,visits\n1,2,4\n")
    change(shop, "id,seq,tier\n1,3,gold\n")
    assert [row[3:] for row in shop.rows()] == [(5, "a", "gold")]
    assert shop.column("created")[0].day == 1
    assert len({each.partition for each in shop.table.file_slices()}) == 1


def test_first_wins_and_the_policy_come_from_the_project_file(shop):
    shop.configure(merge="first_wins", first_wins_ttl="7d", tombstone_ttl="30d", memory_budget="1MiB")
    assert change(shop, "id,seq\n1,1\n", "id,seq\n1,2\n").losers_dropped == 1
    assert shop.rows() == [(1, 1)]
    policy = shop.table.policy
    assert (policy.first_wins_ttl, policy.tombstone_ttl) == (timedelta(7), timedelta(30))
    assert policy.memory_budget == 2**20


@pytest.mark.parametrize("keep", [True, False])
def test_late_updates_are_kept_unless_the_file_says_not(shop, keep):
    shop.configure(keep_late_updates=keep)
    assert change(shop, "id,seq\n1,5\n", "id,seq\n1,2\n").losers_kept == keep


@pytest.mark.parametrize(("setting", "count"), [({}, 1), ({"key_scope": "partition"}, 2), ({"buckets": 4}, 2)])
def test_a_key_is_unique_in_its_scope(shop, setting, count):
    shop.configure(partition_by="region", **setting)
    change(shop, "id,seq,region\n1,1,eu\n", "id,seq,region\n1,2,us\n")
    assert len(shop.rows()) == count


@pytest.mark.parametrize(("kept", "seq"), [("older", 1), ("newer", 2)])
def test_each_project_gets_the_rule_beside_its_own_file(shop, kept, seq):
    shop.put("rules.py", RULE.format(kept))
    shop.configure(merge="rules:Keep", initial_load=None)
    change(shop, "id,seq\n1,1\n", "id,seq\n1,2\n")
    assert shop.rows() == [(1, seq)]
    assert Table.open(shop.config.location).contract.merge == "custom:Keep"
    assert not check_table(shop.config).problems

    shop.configure(merge="rules:Other")
    with pytest.raises(ContractError, match="merge is 'custom:Keep', not 'custom:Other'"):
        shop.ingest()


def test_a_rule_may_be_on_the_path(shop, tmp_path, monkeypatch):
    (tmp_path / "installed_rules.py").write_text(RULE.format("older"))
    monkeypatch.syspath_prepend(tmp_path)
    shop.configure(merge="installed_rules:Keep")
    change(shop, "id,seq\n1,1\n", "id,seq\n1,2\n")
    assert shop.rows() == [(1, 1)]


@pytest.mark.parametrize(
    ("merge", "problem"),
    [
        ("absent:Keep", "there is no module 'absent'"),
        ("rules:Absent", "has no 'Absent'"),
        ("rules:Plain", "is not a MergeRule"),
        ("broken:Keep", "importing 'broken' raised ModuleNotFoundError.*not_installed"),
    ],
)
def test_a_bad_rule_fails_the_work_but_not_the_reading_of_the_file(shop, merge, problem):
    shop.put("rules.py", RULE.format("older"))
    shop.put("broken.py", "import not_installed")
    shop.configure(merge=merge)
    assert shop.config.contract.merge == merge
    assert check_table(shop.config).problems
    with pytest.raises(ConfigError, match=problem):
        shop.ingest()
