"""Four writers and the services on one table, through random `kill -9`s, against a model of what must be there.

A batch follows from its source and number, and commits with that number as its checkpoint. So the checkpoints say
exactly which batches landed, acknowledged or not. No two rows tie, so the order of commits does not matter.
"""

import gc
import multiprocessing
import os
import random
import signal
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import lakewright as lw
from lakewright.storage import open_storage
from tests.support.model import spelt
from tests.support.tables import ORDERS, batch, order

SOURCES = ["left", "right", "shared"]
ROLES = ["left", "right", "shared", "shared", "services"]
EXPIRY_SECONDS = 1
KILLS_BETWEEN_COMMITS, KILLS_BETWEEN_CLEANINGS = 4, 50
PATIENCE_SECONDS = 180


def rows_of(source, number):
    """Late rows, deletes and moves of keys that all sources share, and one row that nothing overwrites."""
    rng = random.Random(f"{source} {number}")
    rows = [order(f"receipt-{source}-{number}", 0, region=rng.choice(["eu", "us"]))]
    for key in rng.sample(range(number // 2, number // 2 + 16), 5):
        seq = (number + rng.randrange(20)) * 10**7 + number * 10 + SOURCES.index(source)
        rows.append(order(f"k{key}", seq, f"{source} {number}", rng.choice(["eu", "us"]), rng.random() < 0.2))
    return rows


def model(landed):
    rows = [row for source, last in landed.items() for n in range(1, last + 1) for row in rows_of(source, n)]
    latest = {row["id"]: row for row in sorted(rows, key=lambda row: row["seq"])}
    return batch(*(row for row in latest.values() if not row["deleted"]))


def write_next_batch(table, source, folder):
    start = table.checkpoints().get(source)
    number = int(start or 0) + 1
    commit = table.upsert(batch(*rows_of(source, number)), checkpoint=lw.CheckpointMove(source, start, str(number)))
    with (folder / "acknowledged").open("a") as log:
        log.write(f"{source} {number} {commit.requested}\n")


def run_services(table, folder):
    table.maintenance.compact()
    if table.maintenance.clean(1).files:
        with (folder / "cleaned").open("a") as log:
            log.write("\n")


def work(url, role, folder, environment):
    gc.freeze()  # or each new process would walk, and so copy, all that was preloaded
    os.environ.clear()  # the fork server has that of its first use
    os.environ.update(environment)
    try:
        table = lw.Table.open(url)
        while multiprocessing.parent_process().is_alive():
            with suppress(lw.RetryableError):
                if role == "services":
                    run_services(table, folder)
                else:
                    write_next_batch(table, role, folder)
    except BaseException:
        with (folder / "errors").open("a") as log:
            log.write(f"{role}: {traceback.format_exc()}\n")
        raise


def acknowledged(folder):
    return [tuple(line.split()) for line in (folder / "acknowledged").read_text().splitlines()]


def await_more(log):
    before, deadline = log.stat().st_size, time.monotonic() + PATIENCE_SECONDS
    while log.stat().st_size == before:
        assert not (errors := log.with_name("errors").read_text()), errors
        assert time.monotonic() < deadline, f"nothing is {log.name} any more"
        time.sleep(0.02)


def kill_at_random(url, kills, folder):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "lakewright.table", "lakewright.storage.s3.storage", "pandas", "polars"])
    rng, workers = random.Random(kills), []

    def started(role):
        worker = context.Process(target=work, args=(url, role, folder, dict(os.environ)))
        worker.start()
        return worker

    try:
        workers.extend(started(role) for role in ROLES)
        for kill in range(kills):
            if kill % KILLS_BETWEEN_COMMITS == 0:
                await_more(folder / "acknowledged")
            # A cleaning first rolls back dead writes, so unbroken kills would keep it from ever starting.
            if kill % KILLS_BETWEEN_CLEANINGS == 10:
                await_more(folder / "cleaned")
            time.sleep(rng.uniform(0, 0.6))
            victim = rng.randrange(len(ROLES))
            workers[victim].kill()
            workers[victim].join()
            assert workers[victim].exitcode == -signal.SIGKILL, (folder / "errors").read_text()
            workers[victim] = started(ROLES[victim])
        await_more(folder / "acknowledged")
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    assert not (errors := (folder / "errors").read_text()), errors


def checked_rows(url, acknowledgements):
    table = lw.Table.open(url)
    landed = {source: int(number) for source, number in table.checkpoints().items()}
    history = table.history(archived=True)
    writes = {each.requested for each in history if (each.action, each.state) == ("deltacommit", "completed")}
    assert [each for each in acknowledgements if int(each[1]) > landed[each[0]] or each[2] not in writes] == []
    assert len({each[:2] for each in acknowledgements}) == len(acknowledgements), "a batch was acknowledged twice"
    assert len(writes) == sum(landed.values()), "a batch was committed twice, or skipped"
    expected = model(landed)
    assert spelt(table.scan().to_arrow()) == spelt(expected)
    return expected


def run_with_kills(url, kills, also_check=lambda expected: None):
    """Return the rows that the table holds. `also_check` sees it as the kills left it, and again once tidied."""
    contract = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "deleted"}
    table = lw.Table.create(url, ORDERS, type="merge_on_read", lock_expiry=f"{EXPIRY_SECONDS}s", **contract)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for log in ("acknowledged", "cleaned", "errors"):
            (folder / log).touch()
        kill_at_random(url, kills, folder)
        acknowledgements = acknowledged(folder)
    time.sleep(2 * EXPIRY_SECONDS)
    also_check(checked_rows(url, acknowledgements))

    table.maintenance.rollback()
    table.maintenance.compact()
    table.maintenance.clean(1)
    assert [each for each in table.history() if each.state != "completed"] == []
    expected = checked_rows(url, acknowledgements)
    also_check(expected)
    actions = dict(Counter(each.action for each in table.history(archived=True)))
    print(f"{kills} kills, {len(acknowledgements)} acknowledged writes, {expected.num_rows} rows, {actions}")
    return expected


def download(url, folder):
    """Copy a table's objects into a new local folder."""
    storage = open_storage(url)

    def copy(path):
        (folder / path).mkdir()
        for entry in storage.list(path):
            inner = f"{path}/{entry.name}".lstrip("/")
            if entry.is_folder:
                copy(inner)
            else:
                (folder / inner).write_bytes(storage.get(inner))

    copy("")
    return folder
