"""`lakewright demo` runs this project: a made-up shop, which is the same every time."""

import json
import os
import random
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from lakewright.errors import ConfigError
from lakewright.project.atomic import write_if_missing

_PROJECT = b"""\
# The sample project of `lakewright demo`. Its rows are made up.
root: ./lake

tables:
  orders:
    type: merge_on_read            # changes go to log files, which the window compacts
    key: order_id
    ordering: updated_at
    partition_by: region
    delete_marker: deleted
    columns: {amount: "decimal(10, 2)"}
    initial_load: {files: exports/orders/*.csv}
    sources:
      drops: {files: changes/orders/*.parquet, max_batch_files: 1}

  customers:
    type: copy_on_write            # changes rewrite base files, whose old versions cleaning deletes
    key: customer_id
    ordering: version
    delete_marker: deleted
    initial_load: {files: exports/customers/*.csv}
    sources:
      crm: {files: changes/customers/*.jsonl, max_batch_files: 1}

windows:
  nightly: {cron: "0 0 * * *", timezone: UTC, duration: 1h, tables: [orders], services: [compact]}

# So short that the demo has files to delete. Keep real tables for longer than their slowest query: `retain: 24h`.
cleaning: {cron: "0 23 * * *", retain_commits: 1}
"""
_FOLDERS = ("exports", "changes", "lake", ".lakewright")

_ORDERS, _CUSTOMERS, _DAYS_OF_CHANGES = 20_000, 2_000, 3
_EXPORTED_AT = datetime(2026, 3, 1, tzinfo=UTC)
_REGIONS = ("apac", "eu", "us")

_Row = dict[str, object]
# The row of a given number as it stood on a given day. The export is of day 0.
_RowMaker = Callable[[int, int], _Row]


def write_sample_project(folder: str | os.PathLike[str]) -> Path:
    """Return the project file. Of a sample that is there already, write only the files that are missing."""
    folder = Path(folder).absolute()
    project_file = folder / "lakewright.yaml"
    if not (project_file.is_file() and project_file.read_bytes() == _PROJECT):
        if taken := next(filter(os.path.lexists, (project_file, *(folder / name for name in _FOLDERS))), None):
            raise ConfigError(
                f"{taken} is not the demo's, or has been edited, so nothing was written. "
                "Give the demo another folder; to open a project of your own, run `lakewright ui`."
            )
        # First, so that an interrupted attempt is known as ours.
        write_if_missing(project_file, _PROJECT)
    for name, content in _data_files():
        write_if_missing(folder / name, content)
    return project_file


def _data_files() -> Iterator[tuple[str, bytes]]:
    half, as_csv = _ORDERS // 2, partial(_encode, pyarrow.csv.write_csv)
    for part, start in enumerate((0, half), start=1):
        yield f"exports/orders/part-{part}.csv", as_csv([_order(number, 0) for number in range(start, start + half)])
    yield "exports/customers/all.csv", as_csv([_customer(number, 0) for number in range(_CUSTOMERS)])
    for day in range(1, _DAYS_OF_CHANGES + 1):
        yield f"changes/orders/day-{day}.parquet", _encode(pyarrow.parquet.write_table, _changes(_order, _ORDERS, day))
        lines = (f"{json.dumps(row)}\n" for row in _changes(_customer, _CUSTOMERS, day))
        yield f"changes/customers/day-{day}.jsonl", "".join(lines).encode()


def _changes(row: _RowMaker, exported: int, day: int) -> list[_Row]:
    """For every hundred exported rows, make five updates, one late row that loses, one delete and one new row."""
    one_percent = exported // 100
    touched = random.Random(day).sample(range(exported), 7 * one_percent)
    late, deleted, updated = touched[:one_percent], touched[one_percent : 2 * one_percent], touched[2 * one_percent :]
    new = range(exported + (day - 1) * one_percent, exported + day * one_percent)
    return [
        *(row(number, day) for number in (*updated, *new)),
        *(row(number, -1) for number in late),
        *(row(number, day) | {"deleted": True} for number in deleted),
    ]


def _order(number: int, day: int) -> _Row:
    chance = random.Random(number)
    return {
        "order_id": f"ord-{number:05}",
        "customer_id": chance.randrange(_CUSTOMERS),
        "region": chance.choice(_REGIONS),
        "status": ("in_cart", "created", "paid", "shipped", "delivered")[day + 1],
        "amount": Decimal(chance.randrange(100, 50_000)).scaleb(-2),
        "updated_at": _EXPORTED_AT + timedelta(days=day, seconds=-chance.randrange(86_400)),
        "deleted": False,
    }


def _customer(number: int, day: int) -> _Row:
    return {
        "customer_id": number,
        "email": f"customer-{number}@example.com",
        "tier": ("visitor", "basic", "silver", "gold", "platinum")[day + 1],
        "version": day + 2,
        "deleted": False,
    }


def _encode(write: Callable[[pa.Table, pa.NativeFile], None], rows: list[_Row]) -> bytes:
    write(pa.Table.from_pylist(rows), sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())
