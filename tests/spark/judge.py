"""Hudi on Spark, the judge of the format. Needs Java 17, Maven and uv; it fetches the rest on first use."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pyarrow.parquet as pq

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lakewright-tests"
RELEASES = {"1.2.1": ("4.0.1", "hudi-spark4.0-bundle_2.13")}


class SparkError(Exception):
    pass


def fetch_bundle(release):
    artifact = RELEASES[release][1]
    bundle = CACHE / f"{artifact}-{release}.jar"
    if not bundle.exists():
        coordinates = f"-Dartifact=org.apache.hudi:{artifact}:{release}"
        subprocess.run(["mvn", "-q", "-B", "dependency:copy", coordinates, f"-DoutputDirectory={CACHE}"], check=True)
    return bundle


class Judge:
    """One Spark process, which takes seconds to start: share it."""

    def __init__(self, scratch, release="1.2.1"):
        self._scratch = Path(scratch)
        self._numbers = itertools.count()
        self._log = self._scratch / "spark.log"
        pyspark = f"pyspark=={RELEASES[release][0]}"
        command = ["uv", "run", "--no-project", "--isolated", "--python", "3.11", "--with", pyspark, "python"]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, Path(__file__).with_name("driver.py"), fetch_bundle(release)],
                cwd=self._scratch,
                env={**os.environ, "SPARK_LOCAL_IP": "127.0.0.1", "TZ": "UTC"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=120)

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

    def write(self, path, rows, operation="upsert", options=None, mode="append"):
        given = self._new_path()
        pq.write_table(rows, given)
        options = {"hoodie.datasource.write.operation": operation, **(options or {})}
        self._ask(verb="write", path=str(path), options=options, rows=given, mode=mode)

    def sql(self, statement):
        self._ask(verb="sql", statement=statement)

    def _new_path(self):
        return str(self._scratch / f"rows-{next(self._numbers)}")

    def _ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise SparkError(f"Spark has ended:\n{self._log.read_text()[-4000:]}")
        if error := json.loads(reply)["error"]:
            causes = [line for line in error.splitlines() if not line.startswith("\t")]
            raise SparkError("\n".join(causes)[:4000])
