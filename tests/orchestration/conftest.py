import dagster as dg
import pytest

from dagster_lakewright.local.runs import LocalRuns
from lakewright.config.project import load_project
from tests.orchestration.shop import Shop


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path)
    shop.export("orders", "a.csv", (1, 1, "new"), (2, 1, "new"))
    shop.export("orders", "b.csv", (3, 1, "new"))
    shop.export("customers", "a.csv", (7, 1, "active"))
    return shop


@pytest.fixture
def runs(shop):
    with dg.DagsterInstance.ephemeral(settings={"telemetry": {"enabled": False}}) as instance:
        yield LocalRuns(load_project(shop.file), instance)


@pytest.fixture
def loaded(shop):
    """The shop, with both tables loaded by the engine alone."""
    shop.load("orders")
    shop.load("customers")
    return shop
