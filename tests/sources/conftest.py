import pytest

from lakewright.sources.kafka.cluster import Cluster
from tests.sources.registry import running_registry
from tests.sources.servers import running_connect, running_kafka
from tests.sources.topics import Follower, MemoryTopic


@pytest.fixture
def topic(monkeypatch):
    topic = MemoryTopic()
    monkeypatch.setattr(Cluster, "join", lambda settings: topic)
    return topic


@pytest.fixture
def orders(tmp_path, topic):
    return Follower(tmp_path, topic)


@pytest.fixture
def registry():
    with running_registry() as server:
        yield server


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with running_kafka(tmp_path_factory.mktemp("kafka")) as server:
        yield server


@pytest.fixture(scope="session")
def connect(tmp_path_factory, broker, postgres_server):
    with running_connect(tmp_path_factory.mktemp("connect"), broker) as server:
        yield server
