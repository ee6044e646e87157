"""These tests use SQLite, or the PostgreSQL database in LAKEWRIGHT_TEST_CONTROL_URL, whose tables of ours they drop."""

import os

import pytest
import sqlalchemy as sa

from lakewright.control.database import ControlDatabase, control_url
from lakewright.control.models import VERSION_TABLE, metadata
from tests.control.clocks import SteppedClock


@pytest.fixture
def setting(tmp_path):
    """The `control` setting of a database that we have never used."""
    setting = os.environ.get("LAKEWRIGHT_TEST_CONTROL_URL")
    if setting:
        engine = sa.create_engine(control_url(setting, tmp_path), poolclass=sa.NullPool)
        with engine.begin() as connection:
            metadata.drop_all(connection)
            connection.exec_driver_sql(f"DROP TABLE IF EXISTS {VERSION_TABLE}")
    return setting


@pytest.fixture
def database(setting, tmp_path):
    database = ControlDatabase(setting, tmp_path)
    yield database
    database.close()


@pytest.fixture
def clock():
    return SteppedClock()
