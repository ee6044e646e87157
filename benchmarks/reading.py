"""Times a snapshot read of `orders` with its batches unmerged, beside bare pyarrow and the `hudi` package.

    uv run --with hudi python benchmarks/reading.py FOLDER [--rows 10000000] [--batches 10]

It reads two tables: ours, with Parquet log blocks, and one that Hudi 1.2.1 on Spark writes, with Avro blocks. The
second needs Java and Maven, and takes minutes. What FOLDER already holds of them is used again.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orders
import pyarrow as pa
import pyarrow.parquet as pq
from expected import check_rows, expected_rows
from measuring import CORES, in_new_process, warm

import engine
from lakewright.table import Table

sys.path.append(str(Path(__file__).parents[1]))
from tests.spark.judge import Judge

MEMORY_LIMIT_MB = 1500
SPARK_SETTINGS = {
    "spark.driver.memory": "10g",
    "spark.driver.extraJavaOptions": "",
    "spark.sql.shuffle.partitions": "8",
    "spark.default.parallelism": "2",
}
# The bucket index is Spark's fastest on this workload, and the one with which it gets the right rows.
SPARK_OPTIONS = {
    "hoodie.table.name": "orders",
    "hoodie.datasource.write.table.type": "MERGE_ON_READ",
    "hoodie.datasource.write.recordkey.field": "order_id",
    "hoodie.datasource.write.partitionpath.field": "region",
    "hoodie.table.ordering.fields": "seq",
    "hoodie.payload.delete.field": "deleted",
    "hoodie.payload.delete.marker": "true",
    "hoodie.index.type": "BUCKET",
    "hoodie.bucket.index.num.buckets": "1",
    "hoodie.compact.inline": "false",
    "hoodie.metadata.enable": "false",
}


def batches_of(folder: Path) -> list[Path]:
    return sorted((folder / "workload/changes").glob("*.parquet"))


def write_ours(folder: Path) -> None:
    engine.load(folder)
    for batch in batches_of(folder):
        engine.upsert(folder, batch)


def write_sparks(folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, Judge(scratch, settings=SPARK_SETTINGS) as spark:
        table = Path(scratch, "orders")
        spark.write(
            table, pa.concat_tables(map(pq.read_table, engine.load_files(folder))), "bulk_insert", SPARK_OPTIONS
        )
        for batch in batches_of(folder):
            spark.write(table, pq.read_table(batch), "upsert", SPARK_OPTIONS)
        table.rename(folder / "spark")


def bare_read(folder: Path) -> None:
    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(lambda file: pq.read_table(file, use_threads=False).num_rows, engine.load_files(folder)))


def our_read(table: Path) -> None:
    for _ in Table.open(table).scan().to_reader():
        pass


def hudi_read(table: Path) -> None:
    from hudi import HudiTableBuilder

    HudiTableBuilder.from_base_uri(str(table)).build().read()


def run(folder: Path, rows: int, batches: int) -> None:
    if not (folder / "workload").exists():
        in_new_process(orders.write, folder / "workload", rows, batches, rows // 100, 7)
    tables = [("Parquet", folder / "table", write_ours, 3.5), ("Spark's Avro", folder / "spark", write_sparks, 4.5)]
    expected = in_new_process(expected_rows, folder / "workload")
    for _, table, write, _ in tables:
        if not table.exists():
            in_new_process(write, folder)
        in_new_process(check_rows, table, expected)

    bare = in_new_process(warm, bare_read, folder)
    print("| Reader | Log blocks | Seconds | Times the bare read | Target | Peak MB |\n" + "| --- " * 6 + "|")
    print(f"| Bare pyarrow | | {bare.seconds:.2f} | 1 | | {bare.peak_mb:.0f} |")
    for reader, read in (("lakewright", our_read), ("`hudi`", hudi_read)):
        for blocks, table, _, target in tables:
            took = in_new_process(warm, read, table)
            ratio = took.seconds / bare.seconds
            missed = ratio > target or took.peak_mb > MEMORY_LIMIT_MB
            goal = f"{target}{' MISSED' if missed else ''}" if read is our_read else ""
            print(
                f"| {reader} | {blocks} | {took.seconds:.2f} | {ratio:.1f} | {goal} | {took.peak_mb:.0f} |", flush=True
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--batches", type=int, default=10)
    run(**vars(parser.parse_args()))
