"""A table follows a log that begins anew, and one that has no positions."""

import json
import random

import pytest

from lakewright.commit.checkpoints import CheckpointMove
from lakewright.ingest.positions import move_source
from lakewright.ingest.quarantine.replay import replay_quarantine
from tests.sources.events import NOON, TOAST, binlog, wal

# Each gives the `source` of a change in the old log and in the new one, by its number.
LOGS = {
    "failover": (lambda n: binlog(1, 412, 100 * n, n), lambda n: binlog(2, 2, 100 * n, 20 + n)),
    "in the same second": (lambda n: binlog(1, 412, 100 * n, 0), lambda n: binlog(2, 2, 100 * n, 0)),
    "to a slower clock": (lambda n: binlog(1, 412, 100 * n, 30 + n), lambda n: binlog(2, 2, 100 * n, n)),
    "by a replica": (lambda n: binlog(1, 6, 100 * n, 0, n), lambda n: binlog(1, 5, 100 * n, 0, 20 + n)),
    "inside a transaction": (lambda n: binlog(1, 6, 100 * n, 0, 7), lambda n: binlog(1, 5, 100 * n, 0, 7)),
    "restore": (lambda n: wal(90_000 + 100 * n, n), lambda n: wal(89_000 + 10 * n, 20 + n)),
    "restore, with only lsn": (lambda n: {"lsn": 2**32 + n}, lambda n: {"lsn": 2**24 + n}),
}


@pytest.mark.parametrize("log", LOGS)
def test_a_log_that_begins_anew_is_followed_and_what_is_sent_again_undoes_nothing(orders, db, log, source):
    old, new = LOGS[log]
    orders.configure(source=source)
    for id in (3, 6, 4):
        db.send("c", old(id), {"id": id, "title": "old", "body": "long"})
    orders.ingest()
    db.send("u", new(1), {"id": 3, "title": "first", "body": TOAST})
    db.send("u", new(2), {"id": 3, "title": "second", "body": TOAST})
    db.send("d", new(3), {"id": 4})
    orders.ingest()
    db.send("u", new(1), {"id": 3, "title": "first", "body": TOAST})
    orders.ingest()
    assert orders.rows("id", "title", "body") == [(3, "second", "long"), (6, "old", "long")]


@pytest.mark.parametrize("log", ["failover", "restore"])
def test_changes_of_the_old_log_that_come_again_undo_nothing(orders, spelt, log):
    db, (old, new) = spelt(), LOGS[log]
    for place, title in ((old(1), "a"), (old(2), "b"), (new(1), "c"), (old(1), "a")):
        db.send("u", place, {"id": 3, "title": title})
    orders.ingest()
    assert orders.rows("title") == [("c",)]


def test_a_snapshot_of_a_restored_database_replaces_rows(orders, db):
    db.send("c", wal(9000, 1), {"id": 3, "title": "lost in the restore"})
    db.send("d", wal(9100, 2), {"id": 6})
    orders.ingest()
    for id in (3, 6):
        db.send("r", wal(8000, 3), {"id": id, "title": "restored"})
    db.send("u", wal(8100, 4), {"id": 6, "title": "changed"})
    orders.ingest()
    assert orders.rows("id", "title") == [(3, "restored"), (6, "changed")]


def test_transactions_that_overlap_begin_no_new_log(orders, db):
    db.send("c", wal(900, 1, last_commit=100), {"id": 3})
    db.send("c", wal(200, 2, last_commit=950), {"id": 6})
    orders.ingest()
    assert orders.rows("id", "_lakewright_position") == [(3, 900), (6, 200)]


def test_connectors_that_share_a_topic_have_logs_of_their_own(orders, db):
    for step in range(1, 4):
        db.send("u", binlog(1, 412, 100 * step, 2 * step) | {"name": "east"}, {"id": 3, "title": str(step)})
        db.send("u", binlog(2, 2, 100 * step, 2 * step + 1) | {"name": "west"}, {"id": 6, "title": str(step)})
    orders.ingest()
    assert orders.rows("id", "_lakewright_position") == [(3, (412 << 38) + 300), (6, (2 << 38) + 300)]
    db.send("u", binlog(3, 1, 100, 9) | {"name": "renamed"}, {"id": 3, "title": "4"})
    orders.ingest()
    assert orders.rows("id", "title") == [(3, "4"), (6, "3")]


@pytest.mark.parametrize("first", [0, 1, 2])
def test_truncates_part_the_rows_rightly_on_both_sides_of_a_failover(orders, db, first):
    orders.topic.first = first
    db.send("c", binlog(1, 412, 100, 1, 1), {"id": 1})
    db.send("t", binlog(1, 412, 200, 2, 2), partition=1)
    orders.ingest()
    db.send("c", binlog(2, 2, 100, 3, 1), {"id": 2})
    orders.ingest()
    assert orders.rows("id") == [(2,)]
    db.send("t", binlog(2, 2, 200, 4, 2), partition=1)
    db.send("c", binlog(2, 2, 300, 5, 3), {"id": 3})
    orders.ingest()
    assert orders.rows("id") == [(3,)]


def test_a_checkpoint_of_0_1_0_tells_a_failover_from_changes_that_are_sent_again(orders, db):
    for pos, title in ((100, "a"), (200, "b")):
        db.send("u", binlog(1, 412, pos, pos), {"id": 3, "title": title})
    orders.ingest()
    table, ours = orders.table, orders.table.checkpoints()["cdc"]
    older = {name: value for name, value in json.loads(ours).items() if name != "log"}
    table.upsert(table.schema.empty_table(), checkpoint=[CheckpointMove("cdc", ours, json.dumps(older))])
    db.send("u", binlog(1, 412, 100, 100), {"id": 3, "title": "a"})
    orders.ingest()
    assert orders.rows("title") == [("b",)]
    db.send("u", binlog(2, 2, 100, 300), {"id": 3, "title": "c"})
    orders.ingest()
    assert orders.rows("title") == [("c",)]


def test_a_change_from_the_quarantine_keeps_its_place_in_the_new_log(orders, db):
    orders.configure(source={"max_bad_share": 1, "transform": "SELECT id, title::INT AS n FROM source"})
    db.send("c", binlog(1, 412, 100, 1), {"id": 3, "title": "1"})
    orders.ingest()
    db.send("u", binlog(2, 2, 100, 2), {"id": 3, "title": "#2"})
    orders.ingest()
    orders.configure(source={"transform": "SELECT id, ltrim(title, '#')::INT AS n FROM source"})
    replay_quarantine(orders.config)
    assert orders.rows("n") == [(2,)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_random_history_with_failovers_and_resends_ends_as_the_database_does(orders, db, seed):
    chance, rows, sent, server, file = random.Random(seed), {}, [], 1, 400
    orders.configure(source={"max_batch_rows": chance.choice([4, 25])})
    for step in range(1, 90):
        if chance.random() < 0.08:
            server, file, sent = 3 - server, chance.randrange(1, 500), []
        id, place = chance.randrange(7), binlog(server, file, 100 * step, step, step)
        row = {"id": id, "title": str(step)}
        sent.append(("d" if id in rows and chance.random() < 0.3 else "u", place, row))
        rows = {key: title for key, title in (rows | {id: str(step)}).items() if key != id or sent[-1][0] != "d"}
        for message in [sent[-1], *(sent[-4:-2] if chance.random() < 0.2 else ())]:
            db.send(*message)
        if step % 22 == 0:
            orders.topic.first = chance.randrange(3)
            if step == 66:
                move_source(orders.config, None, "earliest")
            orders.ingest()
            assert orders.rows("id", "title") == sorted(rows.items())


OTHERS = {
    "SQL Server": lambda n: {"change_lsn": f"00000027:00000758:{n:04x}", "ts_ms": NOON},
    "Oracle": lambda n: {"scn": str(2_000_000 - n), "ts_ms": NOON},
    "no clock": lambda n: {"snapshot": "false"},
}


@pytest.mark.parametrize("connector", OTHERS)
def test_changes_that_have_no_position_are_ordered_by_offset(orders, spelt, connector, source):
    db, at = spelt(source=source), OTHERS[connector]
    for number, (op, id) in enumerate([("r", 3), ("r", 6), ("u", 3), ("d", 6), ("u", 3), ("d", 3), ("c", 3)]):
        db.send(op, at(number), {"id": id, "title": str(number)})
    orders.ingest()
    assert (orders.rows("id", "title"), orders.quarantined()) == ([(3, "6")], [])


def test_after_a_rewind_changes_that_have_no_position_still_win(orders, db):
    for title in "abc":
        db.send("u", {"snapshot": "false"}, {"id": 3, "title": title})
    orders.ingest()
    move_source(orders.config, None, "0:3")
    db.send("u", {"snapshot": "false"}, {"id": 3, "title": "d"})
    move_source(orders.config, None, "0:2")
    orders.ingest()
    assert orders.rows("title") == [("d",)]


def test_a_truncate_of_oracle_parts_the_other_partitions_by_scn(orders, db):
    db.send("c", {"scn": "10"}, {"id": 2})
    db.send("t", {"scn": "20"}, partition=1)
    db.send("c", {"scn": "30"}, {"id": 3})
    orders.ingest()
    assert orders.rows("id") == [(3,)]


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("seconds", [0, 1])
def test_a_snapshot_that_comes_again_undoes_nothing_and_fails_no_check(orders, db, seconds, at_once):
    db.send("r", wal(500, 0), {"id": 3, "title": "a"})
    db.send("u", wal(600, seconds), {"id": 3, "title": "b"})
    if not at_once:
        orders.ingest()
    db.send("r", wal(500, 0), {"id": 3, "title": "a"})
    orders.ingest()
    assert (orders.rows("title"), orders.failing()) == ([("b",)], {})
