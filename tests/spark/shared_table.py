"""A table of orders that Spark and we write in turn, beside a plain model of the rows that it must hold."""

import itertools
from datetime import UTC, datetime, timedelta
from pathlib import Path

import lakewright as lw
from tests.support.tables import SteppingClock, batch, canonical, create_orders, order

# Spark compacts after every fifth write unless told otherwise, which would hide what our services left.
_NO_COMPACTION = {"hoodie.compact.inline": "false"}


class SharedTable:
    """Every insert starts a file group. The keys `s` and `t` are written in each turn, by both engines."""

    def __init__(self, spark, folder, type="merge_on_read", merge="event_time", **settings):
        long_ago = SteppingClock(datetime.now(UTC) - timedelta(days=30))
        self.long_ago = create_orders(folder, type, merge=merge, small_file_limit=0, clock=long_ago, **settings)
        self.table = lw.Table.open(self.long_ago.location)
        self.location, self.maintenance = self.table.location, self.table.maintenance
        self.spark, self._merge = spark, merge
        self._versions = {}  # each key's winning version, which may be a delete
        self._past = {}
        self._seqs = itertools.count(100)

    def write(self, *orders, handle=None):
        (handle or self.table).upsert(batch(*orders))
        return self.note(*orders)

    def update(self, keys, region="eu"):
        return self.write(*self.newer(keys, region))

    def spark_writes(self, *orders, options=None):
        has_logs = self.table.contract.type == "merge_on_read"  # Spark refuses to compact any other
        options = _NO_COMPACTION | (options or {}) | ({} if has_logs else _NO_COMPACTION)
        self.spark.write(self.location, batch(*orders), options=options)
        return self.note(*orders)

    def newer(self, keys, region="eu", **fields):
        seq = next(self._seqs)
        return [order(key, seq, f"{key} at {seq}", region, **fields) for key in keys]

    def note(self, *orders):
        """Tell the model of the last commit, and return that commit."""
        for row in orders:
            stored = self._versions.get(row["id"])
            if not stored or self._merge == "commit_time" or row["seq"] >= stored["seq"]:
                self._versions[row["id"]] = row
        commit = [each for each in self.table.history() if each.completed and each.action.endswith("commit")][-1]
        self._past[commit.requested] = dict(self._versions)
        return commit

    def note_dropped(self, region):
        self._versions = {key: row for key, row in self._versions.items() if row["region"] != region}

    def note_restored(self, commit):
        self._versions = dict(self._past[commit.requested])

    def expected(self, as_of=None, since=None):
        versions = self._past[as_of.requested] if as_of else self._versions
        known = self._past[since.requested] if since else {}
        return canonical(batch(*(row for key, row in versions.items() if not row["deleted"] and row != known.get(key))))

    def sparks_rows(self, **query):
        return canonical(self.spark.read(self.location, **query), batch().schema)

    def assert_we_read(self):
        for handle in (self.table, lw.Table.open(self.location)):
            assert canonical(handle.scan().to_arrow()) == self.expected()

    def assert_both_read(self, view="snapshot", as_of=None):
        time = as_of and as_of.requested
        assert canonical(self.table.scan(view, as_of=time).to_arrow()) == self.expected(as_of), "our read"
        assert self.sparks_rows(view=view, as_of=time) == self.expected(as_of), "Spark's read"

    def assert_both_read_changes(self, since):
        expected = self.expected(since=since)
        assert canonical(self.table.changes(since=since.completed).to_arrow(), batch().schema) == expected, "our read"
        start = {"hoodie.datasource.read.begin.instanttime": since.completed}
        assert self.sparks_rows(view="incremental", options=start) == expected, "Spark's read"

    def take_turns(self, options=None):
        """Spark reads and writes, then we do. Each updates stored keys, and Spark adds one, which we then delete."""
        self.assert_both_read()
        self.spark_writes(*self.newer(["s", "t", added := f"sparks {next(self._seqs)}"]), options=options)
        self.assert_we_read()
        commit = self.write(*self.newer("s"), *self.newer([added], deleted=True))
        self.assert_we_read()
        return commit

    def call(self, procedure, options=None, **arguments):
        given = ", ".join(f"{name} => '{value}'" for name, value in {"path": self.location, **arguments}.items())
        return self.spark.sql(f"CALL {procedure}({given})", options)

    def files(self, pattern):
        return {path for path in Path(self.location).glob(pattern) if path.suffix != ".crc"}

    def data_files(self):
        return self.files("region=*/*_*-*")

    def pending(self):
        return [each.action for each in self.table.history() if not each.completed]

    def assert_sound(self):
        """The last word: both read the model's rows, and nothing is left over."""
        self.assert_both_read()
        assert self.pending() == []
        assert [each for each in self.maintenance.doctor().findings if each.kind != "outside_writer"] == []
