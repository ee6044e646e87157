"""Random histories give what a plain dictionary gives."""

import random

import pytest

import lakewright as lw
from tests.tables import TABLE_TYPES, batch, create_orders, order, state

COLUMNS = ["id", "seq", "status", "region"]


def play(model, row, by_event_time):
    """`model` maps a key to its winning version, deleted or not."""
    stored = model.get(row["id"])
    if row["seq"] is None:
        row = {**row, "seq": stored["seq"] if stored else None}
    if not by_event_time or stored is None or stored["seq"] is None or row["seq"] >= stored["seq"]:
        model[row["id"]] = row


def live(model):
    return sorted((tuple(row[name] for name in COLUMNS) for row in model.values() if not row["deleted"]), key=repr)


def random_order(rng, step, serial):
    deleted = rng.random() < 0.25
    seq = None if deleted and rng.random() < 0.3 else rng.randrange(step, step + 6)
    return order(f"k{rng.randrange(40)}", seq, f"{step}-{serial}", rng.choice(["eu", "eu", "us", None]), deleted)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("memory_budget", [None, 4096], ids=["in memory", "in shards"])
@pytest.mark.parametrize("merge", ["event_time", "commit_time"])
@pytest.mark.parametrize("type", TABLE_TYPES)
def test_random_writes_and_services(tmp_path, type, merge, memory_budget, seed):
    rng = random.Random(seed)
    location = create_orders(tmp_path, type, merge=merge, max_file_size=6000).location
    table = lw.Table.open(location, memory_budget=memory_budget)
    model, past = {}, {}
    for step in range(12):
        rows = [random_order(rng, step, serial) for serial in range(rng.choice([1, 5, 60]))]
        before = len(live(model))
        commit = rng.choice([table.upsert, table.bulk_insert])(batch(*rows))
        for row in rows:
            play(model, row, merge == "event_time")
        past[commit.requested] = live(model)
        assert state(table, COLUMNS) == live(model)
        assert commit.summary.rows_inserted - commit.summary.rows_deleted == len(live(model)) - before

        if rng.random() < 0.3:
            table.maintenance.compact()
            assert state(table, COLUMNS, view="read_optimized") == live(model)
        if rng.random() < 0.2:
            earliest = table.maintenance.clean(retain_commits=3).earliest_retained or ""
            past = {time: rows for time, rows in past.items() if time >= earliest}
    for time, rows in past.items():
        assert state(table, COLUMNS, as_of=time) == rows
