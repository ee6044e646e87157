import pytest

from tests.spark.judge import Judge


def pytest_configure(config):
    config.addinivalue_line("markers", "spark_full: the Spark tests beyond the sample that CI runs")


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    with Judge(tmp_path_factory.mktemp("spark")) as judge:
        yield judge
