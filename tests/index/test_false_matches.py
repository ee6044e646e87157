"""With a hash of a few bits, most of a key file's matches are false. The rows must be right all the same."""

import os
import random

import pytest

import lakewright as lw
from lakewright.write import pipeline
from tests.support.model import LAYOUTS, RULES, ModelledTable, play, spelt
from tests.support.outsider import Outsider
from tests.support.tables import TABLE_TYPES, batch, create_orders, order, state, weak_index

HISTORIES = int(os.environ.get("LAKEWRIGHT_HISTORIES", 1))
CASES = [(merge, "table", 9) for merge in RULES] + [("event_time", layout, 9) for layout in list(LAYOUTS)[1:]]
CASES += [("event_time", "table", 6), ("commit_time", "partition", 8)]


@pytest.mark.slow
@pytest.mark.parametrize("type", TABLE_TYPES)
@pytest.mark.parametrize(("merge", "layout", "version"), CASES)
@pytest.mark.parametrize("history", range(HISTORIES))
def test_random_histories(tmp_path, type, merge, layout, version, history):
    rng = random.Random(f"{type} {merge} {layout} {version} {history}")
    with weak_index(bits=3 + history % 3):
        model = ModelledTable(tmp_path / "t", merge, type, layout, version)
        model.checks_counts = False  # a new key that is not confirmed counts as updated
        for step in range(20):
            play(model, rng, step)
            assert spelt(model.table.scan().to_arrow()) == model.expected(), f"step {step}"


@pytest.fixture
def table(tmp_path):
    """Every key matches the one row of `eu`. Its neighbours in the log keep the key range from ruling it out."""
    with weak_index(bits=0):
        table = create_orders(tmp_path)
        table.bulk_insert(batch(order("m", 10)))
        table.upsert(batch(order("m", 10), order("m", 9)))
        yield lw.Table.open(table.location)


def upsert_around(table, *rows):
    table.upsert(batch(order("a", 99, deleted=True), *rows, order("z", 99, deleted=True)))
    return state(table, ["id", "seq", "region"])


def test_a_new_key_does_not_lose_to_another_keys_row(table):
    assert upsert_around(table, order("n", 1)) == [("m", 10, "eu"), ("n", 1, "eu")]


def test_a_new_key_that_is_taken_for_an_update_is_stored_and_found_again(table):
    assert upsert_around(table, order("n", 20)) == [("m", 10, "eu"), ("n", 20, "eu")]
    assert upsert_around(table, order("n", 21, region="us")) == [("m", 10, "eu"), ("n", 21, "us")]


def test_a_false_match_does_not_hide_a_tombstone(table):
    upsert_around(table, order("n", 30, deleted=True))
    table.maintenance.compact()
    assert upsert_around(table, order("n", 20)) == [("m", 10, "eu")]


def test_a_false_match_does_not_hide_the_true_one(table):
    upsert_around(table, order("n", 5, region="us"))
    assert upsert_around(table, order("n", 20)) == [("m", 10, "eu"), ("n", 20, "eu")]


def test_a_late_update_in_a_log_is_not_taken_for_the_row_of_a_file_with_no_ceiling(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_RECENT_COMMITS", 1)
    with weak_index(bits=64):
        table = create_orders(tmp_path)
        Outsider(table).upsert(order("m", 10), order("unordered", None))
        table.upsert(batch(order("m", 1)))
        table.upsert(batch(order("m", 5, region="us")))
    assert state(table, ["id", "seq", "region"]) == [("m", 10, "eu"), ("unordered", None, "eu")]
