import gc
import os
import signal
import sqlite3
import sys

import pytest
import sqlalchemy as sa
from hypothesis import settings

from tests.kafka.servers import running_connect, running_kafka
from tests.s3.server import running_minio
from tests.support.mysql import running_mysql
from tests.support.postgres import running_postgres

# Nothing under test may call out: set before Dagster or an AWS client is imported.
os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:1"  # until the `s3` fixture names its server

# A shell's background job ignores SIGINT, Dagster copies that to SIGTERM, and child processes would inherit both.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests start many processes, and each would otherwise compile its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def pytest_collection():
    """What the test modules import stays to the end, so searching it for garbage is wasted time."""
    gc.disable()


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """A sync shows only after a loss of power, and on most disks it would take longer than the rest of a test."""

    @sa.event.listens_for(sa.Engine, "connect")
    def stop_syncing(connection, _):
        if isinstance(connection, sqlite3.Connection):
            connection.execute("PRAGMA synchronous = OFF")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which still refuses a closed file
        yield


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with running_minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A fresh URL, with the environment set to reach it. Mark the test `s3`."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_url()


@pytest.fixture(scope="session")
def postgres_server():
    with running_postgres() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """A fresh database. Mark the test `postgres`, or `kafka`."""
    return postgres_server.new_database()


@pytest.fixture(scope="session")
def mysql_server():
    with running_mysql() as server:
        yield server


@pytest.fixture
def mysql(mysql_server):
    """A server whose database is empty. Mark the test `mysql`, or `kafka`."""
    mysql_server.run("DROP DATABASE shop")
    return mysql_server


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with running_kafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def connect(tmp_path_factory, broker, postgres_server):
    with running_connect(tmp_path_factory.mktemp("connect"), broker) as server:
        yield server


@pytest.fixture
def every_base_file_has_a_key_file():
    from tests.support.tables import key_files_from

    with key_files_from(0):
        yield
