"""Hudi on Spark, through the tests' judge. It needs Java 17, Maven and uv."""

import os
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import orders
from benchmarks.datasets import ORDERS, Dataset
from benchmarks.expected import rows_of
from benchmarks.measuring import progress
from benchmarks.peers.figures import SPARK_BUCKET, SPARK_DEFAULT, Figures
from benchmarks.peers.work import Work
from benchmarks.steps import size_mb
from benchmarks.workload import SEED, load_files
from tests.spark.judge import Judge

SETTINGS = {
    "spark.driver.memory": "12g",
    "spark.executor.memory": "12g",  # Hudi sizes its merge buffers by this, even in local mode
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC -Xms6g",
    "spark.sql.shuffle.partitions": "8",
    "spark.default.parallelism": "8",
    "spark.hadoop.parquet.compression.codec.zstd.level": "1",
}
# Hudi's own defaults would give it more to do than lakewright has: gzip, and a metadata table with column statistics.
SAME_WORK = {"hoodie.parquet.compression.codec": "zstd", "hoodie.metadata.enable": "false"}
INDEXES = {SPARK_DEFAULT: {}, SPARK_BUCKET: {"hoodie.index.type": "BUCKET", "hoodie.bucket.index.num.buckets": "1"}}
WARM_UP_ROWS = 50_000


def judge(folder: Path) -> Judge:
    return Judge(folder, settings=SETTINGS | {"spark.local.dir": str(folder)})


def options(engine: str, kind: str, dataset: Dataset = ORDERS) -> dict[str, str]:
    contract = {
        "hoodie.table.name": dataset.name,
        "hoodie.datasource.write.table.type": kind,
        "hoodie.datasource.write.recordkey.field": dataset.key,
        "hoodie.datasource.write.partitionpath.field": dataset.partition_by or "",
        "hoodie.table.ordering.fields": "seq",
        "hoodie.compact.inline": "false",
    }
    if dataset.delete_marker:
        contract |= {"hoodie.payload.delete.field": dataset.delete_marker, "hoodie.payload.delete.marker": "true"}
    return contract | SAME_WORK | INDEXES[engine]


def _seconds(step: Callable[..., object], *arguments: object) -> float:
    os.sync()
    started = time.perf_counter()
    step(*arguments)
    return time.perf_counter() - started


def _copy_as_merge_on_read(table: Path, to: Path) -> Path:
    """A load writes the same files for both types, and Hudi lets a table change type this way. It saves a load."""
    properties = shutil.copytree(table, to) / ".hoodie/hoodie.properties"
    properties.write_text(properties.read_text().replace("table.type=COPY_ON_WRITE", "table.type=MERGE_ON_READ"))
    properties.with_name(".hoodie.properties.crc").unlink(missing_ok=True)
    return to


def _data_files(table: Path, pattern: str) -> list[Path]:
    return [*table.glob(pattern), *table.glob(f"[!.]*/{pattern}")]


def _compact(spark: Judge, table: Path, merge_on_read: dict[str, str]) -> None:
    given = merge_on_read | {"hoodie.compact.inline.max.delta.commits": "1"}
    listed = ",".join(f"{name}={value}" for name, value in given.items())
    compacted = spark.sql(f"CALL run_compaction(op => 'run', path => '{table}', options => '{listed}')")
    # A tiny table may have no logs: the default index merges changes into a partition's small base file.
    if not compacted and any(_data_files(table, ".*.log.*")):
        raise RuntimeError("Spark left the logs uncompacted.")


def _newest_base_rows(table: Path) -> str:
    """A query for the rows of a table that has no unmerged logs. A base file is named GROUP_TOKEN_INSTANT."""
    files = sorted(_data_files(table, "[!.]*.parquet"), key=lambda file: file.stem.rpartition("_")[2])
    newest = {(file.parent, file.name.partition("_")[0]): file for file in files}
    return f"SELECT COLUMNS(lambda c: NOT starts_with(c, '_hoodie_')) FROM {rows_of(list(newest.values()))}"


def run(spark: Judge, engine: str, work: Work, tables: Path, figures: Figures) -> None:
    of_kind = partial(options, engine, dataset=work.dataset)

    def upserts(table: Path, kind: str, files: list[Path]) -> list[float]:
        return [_seconds(spark.write_files, table, [file], "upsert", of_kind(kind)) for file in files]

    rewritten = tables / "copy-on-write"
    load = spark.write_files, rewritten, load_files(work.folder), "bulk_insert", of_kind("COPY_ON_WRITE")
    figures.add_runs(engine, "load", [_seconds(*load)])
    figures.add_size(engine, "loaded", size_mb(rewritten))
    logged, one_row = (_copy_as_merge_on_read(rewritten, tables / name) for name in ("merge-on-read", "one-row"))

    # The default index reads every key of the table for each batch, so one batch stands for all.
    singly = len(work.batches) if work.full or engine == SPARK_BUCKET else 1
    figures.add_runs(engine, "upsert", upserts(logged, "MERGE_ON_READ", work.batches[:singly]))
    if rest := work.batches[singly:]:
        spark.write_files(logged, rest, "upsert", of_kind("MERGE_ON_READ"))
    figures.add_size(engine, "unmerged", size_mb(logged))
    figures.add_runs(engine, "read", [_seconds(spark.consume, logged) for _ in range(5 if work.full else 1)])
    figures.add_runs(engine, "compaction", [_seconds(_compact, spark, logged, of_kind("MERGE_ON_READ"))])
    figures.add_rows(engine, "compacted", work.compare(len(work.batches), _newest_base_rows(logged)))

    figures.add_runs(engine, "one_row", upserts(one_row, "MERGE_ON_READ", work.single_rows))
    batches = work.copy_on_write_batches
    figures.add_runs(engine, "copy_on_write", upserts(rewritten, "COPY_ON_WRITE", batches))
    figures.add_rows(engine, "copy-on-write", work.compare(len(batches), _newest_base_rows(rewritten)))


def warm_up(spark: Judge, engine: str, folder: Path) -> None:
    """Every step on a small table, so that the JVM has loaded and compiled their code."""
    orders.write(folder / "workload", WARM_UP_ROWS, 1, WARM_UP_ROWS // 10, SEED)
    run(spark, engine, Work(folder, full=True), folder, Figures(None))
    progress(f"{engine}: the JVM is warm")
