"""LAKEWRIGHT_KILLS sets the number of kills. With LAKEWRIGHT_KILLS_SPARK=1, Spark reads the table in either test."""

import os

import pytest

from tests.s3.kills import download, run_with_kills
from tests.spark.judge import Judge
from tests.support.model import spelt

pytestmark = pytest.mark.s3

KILLS = int(os.environ.get("LAKEWRIGHT_KILLS", 20))


@pytest.mark.parametrize(
    "with_spark",
    [
        pytest.param(os.environ.get("LAKEWRIGHT_KILLS_SPARK") == "1", id="ours"),
        pytest.param(True, id="spark", marks=[pytest.mark.spark, pytest.mark.spark_full]),
    ],
)
def test_writers_and_services_lose_nothing_through_kills(s3, tmp_path, with_spark):
    copies = {}

    def keep_for_spark(expected):
        if with_spark:
            copies[download(s3, tmp_path / f"copy{len(copies)}")] = expected

    assert run_with_kills(s3, KILLS, keep_for_spark).num_rows > 0
    with Judge(tmp_path) as spark:
        for copy, expected in copies.items():
            assert spelt(spark.read(copy)) == spelt(expected)
