"""A table's life through all five operations, and what a test compares of it."""

import random
from pathlib import Path

import pyarrow.dataset as ds
import pyarrow.parquet as pq

import lakewright as lw
from lakewright.snapshot.files import list_data_files
from lakewright.storage import open_storage
from tests.support.tables import ORDERS, batch, order

CONTRACT = {"key": "id", "ordering": "seq", "partition_by": "region", "delete_marker": "deleted"}


def changes(seed, count=200, keys=300):
    """With repeated keys, ties, deletes and moves between partitions. The status tells the rows apart."""
    pick = random.Random(seed)
    return batch(
        *(
            order(f"k{pick.randrange(keys)}", pick.randrange(3), f"{seed}/{n}", pick.choice(["eu", "us"]), n % 9 == 0)
            for n in range(count)
        )
    )


def dataset(folder, *tables):
    Path(folder).mkdir(parents=True)
    for number, rows in enumerate(tables):
        pq.write_table(rows, Path(folder) / f"{number}.parquet")
    return ds.dataset(folder)


def create(location, executor=None, **settings):
    return lw.Table.create(location, ORDERS, executor=executor, **(CONTRACT | settings))


def rows_of(table):
    """With each row's number in its commit, which shows the order of arrival."""
    rows = table.scan(columns=[*ORDERS.names, "_hoodie_commit_seqno"]).to_arrow().to_pylist()
    return sorted((*(row[name] for name in ORDERS.names), row["_hoodie_commit_seqno"][17:]) for row in rows)


def life(table, folder, after_each=lambda name: None):
    """The counts and the rows after each step."""

    def counts(commit):
        done = commit.summary
        return done.rows_inserted, done.rows_updated, done.rows_deleted, done.rows_ignored

    steps = {
        "load": lambda: counts(table.bulk_insert(dataset(folder / "a", changes(1), changes(2)[:0], changes(3)))),
        "second load": lambda: counts(table.bulk_insert(dataset(folder / "b", changes(4), changes(5, keys=900)))),
        "upsert": lambda: counts(table.upsert(changes(6))),
        "compaction": lambda: table.maintenance.compact().slices,
        "clustering": lambda: table.maintenance.cluster("status").slices,
        "cleaning": lambda: table.maintenance.clean(retain_versions=1).files > 0,
    }
    story = {}
    for name, step in steps.items():
        story[name] = step(), rows_of(table)
        after_each(name)
    return story


def strays(table):
    """What lies in storage that no commit wrote: data files, markers, gates and staged rows."""
    storage = open_storage(table.location)
    named = {file.path for each in table.file_slices(all_versions=True) for file in each.files}
    found = [file.path for file in list_data_files(storage) if file.path not in named]
    level = [".hoodie/.temp", ".hoodie/lakewright/scratch", ".hoodie/lakewright/attempts"]
    while level:
        entries = [(f"{folder}/{entry.name}", entry) for folder in level for entry in storage.list(folder)]
        found += [path for path, entry in entries if not entry.is_folder]
        level = [path for path, entry in entries if entry.is_folder]
    return found
