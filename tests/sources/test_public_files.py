"""Other projects' sample files give the rows that those projects, or another reader, find in them.

The files are those of csv-spectrum, Apache parquet-testing and Apache Avro, and are not in this repository.
LAKEWRIGHT_PUBLIC_FILES names a folder that has them in `csv-spectrum`, `parquet-testing` and `avro`.
"""

import json
import os
from pathlib import Path

import duckdb
import pytest

from tests.ingest.conftest import Shop

FOLDER = os.environ.get("LAKEWRIGHT_PUBLIC_FILES")
pytestmark = [pytest.mark.recorded, pytest.mark.skipif(not FOLDER, reason="LAKEWRIGHT_PUBLIC_FILES is not set")]


def files(pattern):
    return pytest.mark.parametrize("path", sorted(Path(FOLDER).glob(pattern)) if FOLDER else [], ids=lambda p: p.name)


def stored_rows(folder, path, **settings):
    """Few of the files have a key, so their rows are numbered."""
    shop, numbered = Shop(folder), "SELECT row_number() OVER () AS n_, * FROM source"
    shop.configure(key="n_", ordering=None, drops={"transform": numbered, **settings})
    shop.put(f"changes/{path.name}", path.read_bytes())
    shop.ingest()
    assert not shop.quarantined()
    return shop.table.scan().to_arrow().sort_by("n_").drop_columns("n_").to_pylist()


@files("csv-spectrum/*.csv")
def test_a_csv_file_gives_the_texts_that_are_recorded_beside_it(tmp_path, path):
    expected = json.loads(path.with_suffix(".json").read_text())
    assert stored_rows(tmp_path, path, columns=dict.fromkeys(expected[0], "string")) == expected


@files("*/*.json")
def test_a_json_file_gives_the_rows_that_python_reads(tmp_path, path):
    text = path.read_text()
    expected = json.loads(text) if text.startswith("[") else list(map(json.loads, text.splitlines()))
    assert stored_rows(tmp_path, path) == expected


@files("parquet-testing/*.parquet")
def test_a_parquet_file_gives_the_rows_that_duckdb_reads(tmp_path, path):
    expected = duckdb.read_parquet(str(path)).to_arrow_table().to_pylist()
    assert [list(row.values()) for row in stored_rows(tmp_path, path)] == [list(row.values()) for row in expected]
