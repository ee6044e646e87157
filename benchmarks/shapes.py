"""Times tables of shapes that `orders` does not have, each beside the bare copy of its own data.

    uv run python -m benchmarks.shapes [SHAPE ...]

Each shape is a query on `orders`, so its right rows follow from the same rule.
"""

import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import steps
from benchmarks.expected import check_rows, database, expected_rows, rows_of
from benchmarks.measuring import Measure, figure, in_new_process, measure, print_header, print_row, typical
from benchmarks.workload import change_files, command_line, load_files, scratch_with_orders

LOAD_FILES = 4  # so that the bare copy has work for every core


@dataclass(frozen=True)
class Shape:
    title: str
    columns: str = "*"
    key: tuple[str, ...] = ("order_id",)
    fewer_rows_by: int = 1


_FILLERS = ("({} % 100000)::BIGINT", "({} % 1000000) / 100", "'v' || {} % 1000", "({} % 100)::INTEGER")
_WIDE = ", ".join(f"{_FILLERS[n % 4].format(f'hash(customer_id * 200 + {n})')} AS c{n}" for n in range(187))
_NESTED = """
    {'city': 'city-' || customer_id % 900, 'place': {'north': weight_kg, 'east': weight_kg * 2}} AS address,
    [{'sku': sku || n, 'quantity': quantity + n} FOR n IN range(quantity % 5)] AS items,
    MAP {'channel': status, 'campaign': 'c' || customer_id % 50} AS tags
"""
_NUMBER = "order_id[5:]::BIGINT"
# Nine changes in ten go to the first loaded key. A loaded row has `seq` 0, and stays as it is.
_IS_HOT = "seq > 0 AND seq % 10 > 0"
_HOT = f"if({_IS_HOT}, 'ord-0000000000000', order_id) AS order_id, if({_IS_HOT}, 'af', region) AS region"
SHAPES = {
    "orders": Shape("`orders` itself"),
    "wide": Shape("200 columns", f"*, {_WIDE}", fewer_rows_by=5),
    "nested": Shape("Nested columns", f"*, {_NESTED}"),
    "uuid": Shape("UUID keys", "* REPLACE (md5(order_id)::UUID::VARCHAR AS order_id)"),
    "composite": Shape(
        "Composite keys",
        f"'shop-' || {_NUMBER} % 1000 AS shop, {_NUMBER} // 1000 AS number, * EXCLUDE (order_id)",
        key=("region", "shop", "number"),
    ),
    "hot": Shape("One hot key", f"* REPLACE ({_HOT})"),
}


def write(shape: Shape, source: Path, folder: Path) -> None:
    for part in ("initial", "changes"):
        (folder / "workload" / part).mkdir(parents=True)
    with database() as sql:
        for file in (*load_files(source), *change_files(source)):
            rows = sql.sql(f"SELECT {shape.columns} FROM {rows_of([file])}").to_arrow_table()
            size = -(-len(rows) // (LOAD_FILES if file.parent.name == "initial" else 1))
            for number, first in enumerate(range(0, len(rows), size)):
                name = f"workload/{file.parent.name}/{file.stem}-{number}.parquet"
                pq.write_table(rows.slice(first, size), folder / name)


def run(shape: Shape, source: Path) -> tuple[Measure, list[Measure]]:
    """The bare copy; and the load, the median upsert, the read and the compaction."""
    folder = source / "shaped"
    table = folder / "table"
    in_new_process(write, shape, source, folder)
    expected = in_new_process(expected_rows, folder / "workload", None, ", ".join(shape.key))
    copy = steps.measure_bare_copy(folder)
    took = [
        measure(steps.load, folder, table, {"key": shape.key}),
        typical(in_new_process(steps.warm_upserts, table, change_files(folder))),
        measure(steps.read, table),
        measure(steps.compact, table),
    ]
    in_new_process(check_rows, table, expected)
    return copy, took


def main() -> None:
    parser = command_line(__doc__, rows=1_000_000, batches=3)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"some of: {', '.join(SHAPES)}")
    given = parser.parse_args()
    if unknown := set(given.shapes) - set(SHAPES):
        parser.error(f"There is no shape {min(unknown)!r}. Choose from: {', '.join(SHAPES)}.")
    print_header("Seconds (times the copy)", "Rows", "The copy", "Load", "Upsert", "Read", "Compaction", "Peak MB")
    has_failed = False
    for shape in (SHAPES[name] for name in given.shapes or SHAPES):
        rows = given.rows // shape.fewer_rows_by
        try:
            with scratch_with_orders(given, rows) as source:
                copy, took = run(shape, source)
        except Exception:
            traceback.print_exc()
            print_row(shape.title, "FAILED")
            has_failed = True
            continue
        times = (f"{figure(each.seconds)} ({figure(each.seconds / copy.seconds)})" for each in took)
        print_row(shape.title, f"{rows:,}", figure(copy.seconds), *times, f"{max(each.peak_mb for each in took):.0f}")
    sys.exit(1 if has_failed else 0)


if __name__ == "__main__":
    main()
