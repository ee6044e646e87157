"""Stands in for another engine, without Java: its commits know nothing of our tombstones, checkpoints and locks."""

import json
import os
import shutil
import time
from pathlib import Path

import javaproperties

import lakewright as lw
from lakewright.format import layout, records
from lakewright.format.dialects import DIALECTS
from lakewright.format.instants import Instant
from tests.support.faults import Intercepted
from tests.support.foreign import properties_of
from tests.support.tables import batch, order

_BY_COMMIT_TIME = {
    "lakewright.merge": "commit_time",
    "hoodie.record.merge.mode": "COMMIT_TIME_ORDERING",
    "hoodie.table.ordering.fields": "",
    "hoodie.table.precombine.field": "",
}
_WRITE_OPTIONS = (
    "hoodie.write.",
    "hoodie.cleaner.",
    "hoodie.metadata.",
    "hoodie.parquet.",
    "hoodie.index.",
    "hoodie.bucket.",
)


def disown(location, values=None):
    """Leave in the table's properties only what Hudi itself stores there, and these values."""
    kept = {k: v for k, v in properties_of(location).items() if not k.startswith(("lakewright.", *_WRITE_OPTIONS))}
    Path(location, layout.PROPERTIES).write_text(javaproperties.dumps(kept | (values or {})), "latin-1")
    return location


class _Unordered(Intercepted):
    """The table as if it had no ordering, so that a delete is logged with no value, as Spark logs it."""

    def get(self, path):
        content = self._storage.get(path)
        if path != layout.PROPERTIES:
            return content
        return javaproperties.dumps(javaproperties.loads(content) | _BY_COMMIT_TIME).encode()


class Outsider:
    def __init__(self, table):
        self.root, self._version = Path(table.location), table.contract.version
        self._timeline = self.root / DIALECTS[self._version].timeline_folder
        self._settings = {"outside_writers": "take_turns", "small_file_limit": table.policy.small_file_limit}

    def upsert(self, *orders, extra=None):
        return self.run(lambda table: table.upsert(batch(*orders)), extra)

    def delete(self, *keys, region="eu"):
        return self.upsert(*(order(key, 0, region=region, deleted=True) for key in keys))

    def delete_at(self, key, seq):
        """A delete with an ordering value of its own."""
        return self.run(lambda table: table.upsert(batch(order(key, seq, deleted=True))), ordered=True)

    def compact(self):
        return self.run(lambda table: table.maintenance.compact(), ordered=True)

    def clean(self):
        """Of every slice but the last."""
        self.run(lambda table: table.maintenance.clean(retain_versions=1))

    def archive(self):
        self.run(lambda table: table.maintenance.archive(keep_commits=1))

    def run(self, work, extra=None, ordered=False):
        """Do some work with our engine, then take out of it whatever is ours."""
        before, side_files = set(self._timeline.iterdir()), set((self.root / layout.SIDE_FILES).glob("*/*"))
        saved = {path: path.read_bytes() for path in side_files if path.is_file()}
        result = work(lw.Table.open(self.root if ordered else _Unordered(self.root), **self._settings))
        for path in set((self.root / layout.SIDE_FILES).glob("*/*")) - side_files:
            path.unlink()
        for path, content in saved.items():
            path.write_bytes(content)
        for path in set(self._timeline.iterdir()) - before:
            if path.name.endswith("commit"):
                self._disown(path, extra or {})
        return result

    def begin(self, groups=(), heartbeat=False, action="deltacommit"):
        """Leave a write inflight, which says that it changes these file groups. Returns its time."""
        requested = str(int(max(each.last_time for each in lw.Table.open(self.root).history())) + 1)
        stats = {partition: [{"fileId": file_id}] for partition, file_id in groups}
        profile = json.dumps({"partitionToWriteStats": stats}) if groups else ""
        for state, content in (("requested", ""), ("inflight", profile)):
            (self._timeline / DIALECTS[self._version].file_name(Instant(requested, action, state))).write_text(content)
        if heartbeat:
            (self.root / layout.HEARTBEATS).mkdir(exist_ok=True)
            (self.root / layout.HEARTBEATS / requested).touch()
        return requested

    def fall_silent(self, requested, minutes=11):
        then = time.time() - 60 * minutes
        for path in (*self._timeline.glob(f"{requested}*"), *(self.root / layout.HEARTBEATS).glob(requested)):
            os.utime(path, (then, then))

    def roll_back(self, commit):
        """A completed commit, as Spark's `rollback_to_instant` does."""
        for path in self._timeline.glob(f"{commit.requested}*"):
            if not path.name.endswith(("requested", "inflight")):
                path.unlink()
        self.fall_silent(commit.requested)
        aside = self.root.with_name("aside")
        shutil.copytree(self.root / layout.SIDE_FILES, aside, dirs_exist_ok=True)
        assert lw.Table.open(self.root).maintenance.rollback(outside=True).rolled_back == (commit.requested,)
        shutil.copytree(aside, self.root / layout.SIDE_FILES, dirs_exist_ok=True)

    def _disown(self, path, extra):
        record = records.decode(path.read_bytes())
        record["extraMetadata"] = {"schema": record["extraMetadata"]["schema"], **extra}
        kind = records.REPLACE if path.name.endswith("replacecommit") else records.COMMIT
        path.write_bytes(json.dumps(record).encode() if self._version < 8 else records.encode(kind, record))
