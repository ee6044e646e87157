import pytest

from lakewright.sources.kafka.cluster import Cluster
from tests.sources.registry import running_registry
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
