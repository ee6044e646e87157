import pytest

from tests.spark.judge import Judge


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    with Judge(tmp_path_factory.mktemp("spark")) as judge:
        yield judge
