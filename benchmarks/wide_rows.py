"""Loads wide rows, and reports the peak memory, which must not follow the size of the input.

    uv run python -m benchmarks.wide_rows [CASE ...] [--times N] [--folder DIR]

At `--times 1`, a text file has 600 MB in rows of 30 kB, and the others repeat three texts of 20 kB in 100,000 rows.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import fastavro
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import orc

import lakewright as lw
from benchmarks.measuring import figure, measure, print_header, print_row, verdict

MOST_MB = 1_000
TEXT_ROWS, REPEATING_ROWS = 20_000, 100_000
_TEXTS = pa.array([letter * 20_000 for letter in "abc"])
_FILLER = "lorem ipsum " * 2_500


def write_text(top: str, row: str, end: str, path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.write(top)
        file.writelines(row % (key, f"{key} {_FILLER}") for key in range(rows))
        file.write(end)


def repeating(start: int, stop: int) -> pa.Table:
    keys = np.arange(start, stop)
    return pa.table({"id": keys, "note": pa.DictionaryArray.from_arrays((keys % 3).astype(np.int32), _TEXTS)})


def plain_pieces(rows: int) -> Iterator[pa.Table]:
    schema = pa.schema({"id": pa.int64(), "note": pa.string()})
    return (repeating(start, min(rows, start + 1_000)).cast(schema) for start in range(0, rows, 1_000))


def write_parquet(path: Path, rows: int) -> None:
    pq.write_table(repeating(0, rows), path, store_schema=False)


def write_orc(path: Path, rows: int) -> None:
    with orc.ORCWriter(path, dictionary_key_size_threshold=1.0, compression="zstd") as writer:
        for piece in plain_pieces(rows):
            writer.write(piece)


def write_avro(path: Path, rows: int) -> None:
    fields = [{"name": "id", "type": "long"}, {"name": "note", "type": "string"}]
    records = (row for piece in plain_pieces(rows) for row in piece.to_pylist())
    with path.open("wb") as file:
        fastavro.writer(file, {"type": "record", "name": "row", "fields": fields}, records, codec="zstandard")


def run_command(command: str, file: Path, rows: int) -> None:
    from lakewright.cli.main import app

    source = f"{{files: {file.name}}}"
    given = f"initial_load: {source}" if command == "load" else f"sources: {{drops: {source}}}"
    (project := file.with_name("lakewright.yaml")).write_text(f"tables: {{wide: {{path: wide, key: id, {given}}}}}")
    with contextlib.redirect_stdout(sys.stderr):
        app(["--project", str(project), command], standalone_mode=False)


def upsert(rows_of: Callable[[Path, int], object], file: Path, rows: int) -> None:
    schema = pa.schema({"id": pa.int64(), "note": pa.string()})
    lw.Table.create(file.with_name("wide"), schema=schema, key="id").upsert(rows_of(file, rows))


def as_dataset(file: Path, rows: int) -> object:
    from pyarrow import dataset

    return dataset.dataset(file)


def as_dictionary(file: Path, rows: int) -> object:
    return repeating(0, rows)


def as_polars(file: Path, rows: int) -> object:
    import polars as pl

    keys = np.arange(rows)
    return pl.DataFrame({"id": keys, "note": pl.Series(_TEXTS).gather(keys % 3)})


_INGEST = partial(run_command, "ingest")


@dataclass(frozen=True)
class Case:
    file: str
    rows: int
    write: Callable[[Path, int], None]
    step: Callable[[Path, int], None] = _INGEST


_CSV = partial(write_text, "id,note\n", "%d,%s\n", "")
CASES = {
    "csv": Case("a.csv", TEXT_ROWS, _CSV),
    "csv-load": Case("a.csv", TEXT_ROWS, _CSV, partial(run_command, "load")),
    "json": Case("a.json", TEXT_ROWS, partial(write_text, "", '{"id": %d, "note": "%s"}\n', "")),
    "json-array": Case("a.json", TEXT_ROWS, partial(write_text, "[", '{"id": %d, "note": "%s"},', '{"id": 0}]')),
    "parquet": Case("a.parquet", REPEATING_ROWS, write_parquet),
    "parquet-load": Case("a.parquet", REPEATING_ROWS, write_parquet, partial(run_command, "load")),
    "orc": Case("a.orc", REPEATING_ROWS, write_orc),
    "avro": Case("a.avro", REPEATING_ROWS, write_avro),
    "python-dataset": Case("a.parquet", REPEATING_ROWS, write_parquet, partial(upsert, as_dataset)),
    "python-dictionary": Case("a.parquet", REPEATING_ROWS, write_parquet, partial(upsert, as_dictionary)),
    "python-polars": Case("a.parquet", REPEATING_ROWS, write_parquet, partial(upsert, as_polars)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--times", type=float, default=1)
    parser.add_argument("--folder", type=Path, help="where the inputs and tables go")
    options = parser.parse_args()
    print_header("Case", "Rows", "File, MB", "Seconds", "CPU seconds", "Peak, MB", "Limit")
    for name in options.cases or CASES:
        case, rows = CASES[name], int(CASES[name].rows * options.times)
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            case.write(file := Path(folder, case.file), rows)
            taken = measure(case.step, file, rows)
            keys = lw.Table.open(file.with_name("wide")).scan(columns=["id"]).to_arrow()["id"]
            assert np.array_equal(np.sort(keys.to_numpy()), np.arange(rows))
            figures = map(figure, (file.stat().st_size / 1e6, taken.seconds, taken.cpu_seconds, taken.peak_mb))
            print_row(name, f"{rows:,}", *figures, verdict(f"{MOST_MB:,}", taken.peak_mb < MOST_MB))


if __name__ == "__main__":
    main()
