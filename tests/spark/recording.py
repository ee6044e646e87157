"""Has Spark write each scenario's table, and keeps beside it what the reference release reads from it.

    FOLDER/<release>/<scenario>/table
    FOLDER/<release>/<scenario>/answers/{snapshot,read_optimized,as_of_<instant>,cdc}.parquet

What a folder already holds is reused, with no Spark started. Delete a scenario's folder after changing it.
"""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from tests.spark.judge import RELEASES, Judge, SparkError
from tests.spark.scenarios import cdc, keys, logs, merging, schemas, timelines  # noqa: F401 (they register themselves)
from tests.spark.scenarios.files import TableFiles
from tests.spark.scenarios.registry import Scenario

CDC_QUERY = {"hoodie.datasource.query.incremental.format": "cdc", "hoodie.datasource.read.begin.instanttime": "000"}


@dataclass(frozen=True)
class Recording:
    scenario: Scenario
    root: Path

    @property
    def folder(self):
        return self.root / str(self.scenario)

    @property
    def files(self):
        return TableFiles(self.folder / "table")

    def answer(self, name):
        return pq.read_table(self.folder / "answers" / f"{name}.parquet")

    def past_snapshots(self):
        """Spark's snapshot by requested time, for each commit that time travel may reach."""
        return {time: self.answer(f"as_of_{time}") for time in self._past_times()}

    def is_written(self):
        return (self.folder / "written").exists()

    def is_answered(self):
        return (self.folder / "answers").exists()

    def write(self, judge):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        self.scenario.write(judge, self.files.path)
        assert self.files.version == RELEASES[judge.release].table_version
        self._ask(judge, self.scenario.writer_answers)
        (self.folder / "written").touch()

    def queries(self):
        queries = {"snapshot": {}, "read_optimized": {"view": "read_optimized"}}
        queries |= {f"as_of_{time}": {"as_of": time} for time in self._past_times()}
        if self.files.properties.get("hoodie.table.cdc.enabled") == "true":
            queries["cdc"] = {"view": "incremental", "options": CDC_QUERY}
        return {name: {"options": self.scenario.read_options} | query for name, query in queries.items()}

    def record(self, reference):
        self._ask(reference, [name for name in self.queries() if name not in self.scenario.writer_answers])
        (self.folder / "answers.unfinished").rename(self.folder / "answers")

    def _ask(self, judge, names):
        unfinished = self.folder / "answers.unfinished"
        unfinished.mkdir(exist_ok=True)
        queries = self.queries()
        for name in names:
            pq.write_table(judge.read(self.files.path, meta=True, **queries[name]), unfinished / f"{name}.parquet")

    def _past_times(self):
        """The commits before the first incomplete write, and from the last cleaning's earliest retained commit on."""
        timeline = self.files.timeline()
        cleanings = [self.files.metadata(instant) for instant in timeline if instant.action == "clean"]
        earliest = cleanings[-1]["earliestCommitToRetain"] if cleanings else ""
        # No scenario leaves an overwrite pending, so a pending replace is version 6's clustering.
        failed = [
            each.requested for each in timeline if not each.completed and each.action in ("commit", "deltacommit")
        ]
        times = [
            each.requested for n, each in enumerate(self.files.commits()) if n not in self.scenario.misread_commits
        ]
        return [time for time in times if time >= earliest and all(time < other for other in failed)]


def prepare(recordings, reference):
    """Write and answer what is missing, with one Spark running at a time. Returns the failures, by scenario."""
    failures = {}

    def attempt(step, recording, judge):
        try:
            step(recording, judge)
        except (SparkError, AssertionError) as error:
            failures[str(recording.scenario)] = error

    for release in RELEASES:
        missing = [each for each in recordings if each.scenario.release == release and not each.is_written()]
        if release == reference.release:
            for recording in missing:
                attempt(Recording.write, recording, reference)
        elif missing:
            reference.stop()
            with tempfile.TemporaryDirectory() as scratch, Judge(scratch, release) as judge:
                for recording in missing:
                    attempt(Recording.write, recording, judge)
    for recording in recordings:
        if recording.is_written() and not recording.is_answered():
            attempt(Recording.record, recording, reference)
    return failures
