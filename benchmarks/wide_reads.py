"""Updates every row of a table of wide rows in one commit, then reads and compacts it, and reports the peak memory.

    uv run python -m benchmarks.wide_reads [TABLE ...] [--steps A,B] [--times N] [--folder DIR]

At `--times 1`, the commit has 500 MB in rows of 25 kB. Rows that compress well all land in one file group.
"""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import lakewright as lw
from benchmarks.measuring import figure, measure, print_header, print_row, verdict

MOST_MB, ROWS, ROW_BYTES = 1_000, 20_000, 25_000
SCHEMA = pa.schema({"id": pa.int64(), "seq": pa.int64(), "note": pa.string()})
_BATCH_ROWS = 400


def compressible(key: int, seq: int) -> str:
    return f"{key} {seq} ".ljust(ROW_BYTES, "x")


def repeating(key: int, seq: int) -> str:
    return "abc"[(key + seq) % 3] * ROW_BYTES


def random_text(key: int, seq: int) -> str:
    return np.random.default_rng([key, seq]).bytes(ROW_BYTES // 2).hex()


TABLES = {
    "merge-on-read": (compressible, {"type": "merge_on_read"}),
    "copy-on-write": (compressible, {"type": "copy_on_write"}),
    "four-groups": (compressible, {"type": "merge_on_read", "buckets": 4}),
    "version-6": (compressible, {"type": "merge_on_read", "version": 6}),
    "repeating": (repeating, {"type": "merge_on_read"}),
    "random": (random_text, {"type": "merge_on_read"}),
}


def write(path: Path, note: Callable[[int, int], str], rows: int, seq: int) -> None:
    def batches() -> Iterator[pa.RecordBatch]:
        for start in range(0, rows, _BATCH_ROWS):
            keys = range(start, min(rows, start + _BATCH_ROWS))
            yield pa.record_batch([list(keys), [seq] * len(keys), [note(key, seq) for key in keys]], SCHEMA)

    lw.Table.open(path).upsert(pa.RecordBatchReader.from_batches(SCHEMA, batches()))


def _after_the_load(path: Path) -> str:
    return lw.Table.open(path).history()[0].completed


def read_changes(cdc: bool, path: Path, rows: int) -> None:
    changes = lw.Table.open(path).changes(_after_the_load(path), cdc=cdc)
    assert sum(batch.num_rows for batch in changes.to_reader()) == rows


def scan(path: Path, rows: int) -> None:
    assert sum(batch["seq"].to_numpy().sum() for batch in lw.Table.open(path).scan().to_reader()) == 2 * rows


def command(name: str, options: str, path: Path, rows: int) -> None:
    from lakewright.cli.main import app

    since = ["--since", _after_the_load(path)] if name == "changes" else []
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stderr(nowhere):
        app([name, str(path), *since, *options.split(), "--output", os.devnull], standalone_mode=False)


def compact(path: Path, rows: int) -> None:
    lw.Table.open(path).maintenance.compact()


STEPS = {
    "cdc": partial(read_changes, True),
    "changes": partial(read_changes, False),
    "scan": scan,
    "read-csv": partial(command, "read", "--format csv"),
    "read-parquet": partial(command, "read", "--format parquet"),
    "changes-cdc-jsonl": partial(command, "changes", "--cdc --json"),
    "compact": compact,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--steps", default=",".join(STEPS), help=", ".join(STEPS))
    parser.add_argument("--times", type=float, default=1)
    parser.add_argument("--folder", type=Path, help="where the tables go")
    options = parser.parse_args()
    rows = int(ROWS * options.times)
    print_header("Table", "Step", "Seconds", "CPU seconds", "Peak, MB", "Limit")
    for name in options.tables or TABLES:
        note, settings = TABLES[name]
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            lw.Table.create(path := Path(folder), SCHEMA, key="id", ordering="seq", **settings)
            steps = {"load": (write, path, note, rows, 1), "update": (write, path, note, rows, 2)}
            steps |= {step: (STEPS[step], path, rows) for step in options.steps.split(",")}
            for step, arguments in steps.items():
                taken = measure(*arguments)
                figures = map(figure, (taken.seconds, taken.cpu_seconds, taken.peak_mb))
                print_row(name, step, *figures, verdict(f"{MOST_MB:,}", taken.peak_mb < MOST_MB))


if __name__ == "__main__":
    main()
