"""Times a snapshot read of `orders` with its batches unmerged, by lakewright and by the `hudi` package.

    uv run python -m benchmarks.reading

Both read two tables: ours, with Parquet log blocks, and one that Hudi 1.2.1 on Spark writes, with Avro blocks. The
second needs Java and Maven, and takes minutes.
"""

from pathlib import Path

from benchmarks import steps
from benchmarks.expected import check_rows, expected_rows
from benchmarks.measuring import figure, in_new_process, print_header, print_row, typical, warm
from benchmarks.peers import spark
from benchmarks.peers.figures import SPARK_BUCKET
from benchmarks.workload import change_files, load_files, run_from_command_line

READS = 5


def write_sparks(folder: Path, table: Path) -> None:
    """With the bucket index, the one with which Spark gets the right rows."""
    options = spark.options(SPARK_BUCKET, "MERGE_ON_READ")
    with spark.judge(folder) as judge:
        judge.write_files(table, load_files(folder), "bulk_insert", options)
        for batch in change_files(folder):
            judge.write_files(table, [batch], "upsert", options)


def hudi_read(table: Path) -> None:
    from hudi import HudiTableBuilder

    HudiTableBuilder.from_base_uri(str(table)).build().read()


def run(folder: Path) -> None:
    tables = {"Ours": folder / "ours", "Spark's": folder / "spark"}
    in_new_process(steps.load, folder, tables["Ours"])
    in_new_process(steps.warm_upserts, tables["Ours"], change_files(folder))
    write_sparks(folder, tables["Spark's"])
    expected = in_new_process(expected_rows, folder / "workload")
    for table in tables.values():
        in_new_process(check_rows, table, expected)

    bare = typical(in_new_process(warm, READS, steps.bare_read, folder))
    print_header("Reader", "Table", "Seconds", "Times the bare read", "Peak MB")
    print_row("Bare pyarrow, with no merge", "", figure(bare.seconds), 1, f"{bare.peak_mb:.0f}")
    for reader, read in (("lakewright", steps.read), ("`hudi`", hudi_read)):
        for name, table in tables.items():
            took = typical(in_new_process(warm, READS, read, table))
            print_row(reader, name, figure(took.seconds), figure(took.seconds / bare.seconds), f"{took.peak_mb:.0f}")


if __name__ == "__main__":
    run_from_command_line(run, __doc__)
