"""Hudi on Spark, the judge of the format. Needs Java 17, Maven and uv; it fetches the rest on first use."""

import itertools
import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lakewright-tests"
REFERENCE = "1.2.1"


class Release(NamedTuple):
    pyspark: str
    artifact: str
    table_version: int


RELEASES = {
    "0.15.0": Release("3.5.6", "hudi-spark3.5-bundle_2.12", 6),
    "1.0.2": Release("3.5.6", "hudi-spark3.5-bundle_2.12", 8),
    "1.2.1": Release("4.0.1", "hudi-spark4.0-bundle_2.13", 9),
}


class SparkError(Exception):
    pass


def fetch_jar(group, artifact, version):
    jar = CACHE / f"{artifact}-{version}.jar"
    if not jar.exists():
        coordinates = f"-Dartifact={group}:{artifact}:{version}"
        subprocess.run(["mvn", "-q", "-B", "dependency:copy", coordinates, f"-DoutputDirectory={CACHE}"], check=True)
    return jar


def fetch_bundle(release):
    return fetch_jar("org.apache.hudi", RELEASES[release].artifact, release)


class Judge:
    """One Spark process, started by the first request. That takes seconds: share it."""

    def __init__(self, scratch, release=REFERENCE, settings=None, environment=None):
        self._environment = environment or {}
        self._settings = json.dumps(settings or {})
        self.release = release
        self._scratch = Path(scratch)
        self._numbers = itertools.count()
        self.log = self._scratch / "spark.log"
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Free the process. A later request starts another."""
        if self._process:
            self._process.communicate(timeout=120)
            self._process = None

    def read(self, path, view="snapshot", as_of=None, where=None, options=None, meta=False):
        options = {
            "hoodie.datasource.query.type": view,
            **({"as.of.instant": as_of} if as_of else {}),
            **(options or {}),
        }
        output = self._new_path()
        self._ask(verb="read", path=str(path), options=options, where=where, output=output)
        rows = pq.read_table(output)
        return rows if meta else rows.drop_columns([name for name in rows.column_names if name.startswith("_hoodie_")])

    def consume(self, path):
        """Read every column of the snapshot, and keep nothing."""
        self._ask(verb="consume", path=str(path))

    def write(self, path, rows, operation="upsert", options=None, mode="append"):
        given = self._new_path()
        pq.write_table(rows, given)
        self.write_files(path, [given], operation, options, mode)

    def write_files(self, path, files, operation="upsert", options=None, mode="append"):
        options = {"hoodie.datasource.write.operation": operation, **(options or {})}
        self._ask(verb="write", path=str(path), options=options, files=list(map(str, files)), mode=mode)

    def sql(self, statement, options=None):
        """The rows, as lists of text. The options hold for this statement only."""
        return self._ask(verb="sql", statement=statement, options=options or {})

    def listings(self, path):
        """Each data file's path and size: by the table's metadata table, and by listing its folders."""
        return self._ask(verb="listings", path=str(path))

    @contextmanager
    def holding_lock(self, path):
        """Hold the table's lock through Hudi's `StorageBasedLockProvider`."""
        self._ask(verb="lock", path=path)
        try:
            yield
        finally:
            self._ask(verb="unlock", path=path)

    def _start(self):
        pyspark = f"pyspark=={RELEASES[self.release].pyspark}"
        command = ["uv", "run", "--no-project", "--isolated", "--python", "3.11", "--with", pyspark, "python"]
        with self.log.open("a") as log:
            return subprocess.Popen(
                [*command, Path(__file__).with_name("driver.py"), fetch_bundle(self.release), self._settings],
                cwd=self._scratch,
                env={**os.environ, "SPARK_LOCAL_IP": "127.0.0.1", "TZ": "UTC", **self._environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def _new_path(self):
        return str(self._scratch / f"rows-{next(self._numbers)}")

    def _ask(self, **request):
        self._process = self._process or self._start()
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SparkError(f"Spark has ended:\n{self.log.read_text()[-4000:]}")
        if error := json.loads(reply)["error"]:
            causes = [line for line in error.splitlines() if not line.startswith("\t")]
            raise SparkError("\n".join(causes)[:4000])
        return json.loads(reply)["answer"]
