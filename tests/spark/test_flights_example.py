"""The flights example, run as its README says, on the real data."""

import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.compute as pc
import pytest

import lakewright as lw

pytestmark = pytest.mark.spark


def delays(rows):
    return rows.num_rows, pc.count(rows["dep_delay"]).as_py(), pc.sum(rows["dep_delay"]).as_py()


def test_we_and_spark_read_the_same_delays(spark, tmp_path):
    for name in ("fetch.py", "lakewright.yaml"):
        shutil.copy(Path(__file__).parents[2] / "examples/flights" / name, tmp_path)

    def lakewright(*arguments):
        subprocess.run([Path(sys.executable).with_name("lakewright"), *arguments], cwd=tmp_path, check=True)

    subprocess.run(["uv", "run", "fetch.py"], cwd=tmp_path, check=True)
    lakewright("load")
    table = lw.Table.open(tmp_path / "lake/flights")
    assert delays(table.scan().to_arrow()) == (336_776, 0, None)

    lakewright("ingest")
    assert delays(spark.read(table.location)) == (336_776, 328_521, 4_152_200)

    lakewright("window", "nightly")
    for view in ("snapshot", "read_optimized"):
        assert delays(table.scan(view).to_arrow()) == (336_776, 328_521, 4_152_200)
        assert delays(spark.read(table.location, view)) == (336_776, 328_521, 4_152_200)
