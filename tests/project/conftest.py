import pytest

from lakewright.project import Project
from tests.control.clocks import SteppedClock
from tests.project.shop import Shop


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path)


@pytest.fixture
def clock():
    return SteppedClock()


@pytest.fixture
def project(shop, clock):
    with Project.open(shop.file, run_id="run-1", clock=clock) as project:
        yield project
