import pytest

from lakewright.sources.kafka.cluster import Cluster
from tests.sources.events import ORDER, SPELLINGS, Connector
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


@pytest.fixture
def db(topic):
    return Connector(topic)


@pytest.fixture(params=SPELLINGS)
def spelt(request, orders, registry):
    """Configures the table, and gives a connector of each spelling in turn."""

    def connect(fields=ORDER, key_size=1, **settings):
        orders.configure(kafka={"schema_registry": registry.url}, **settings)
        return Connector(orders.topic, request.param, registry, fields, key_size)

    connect.has_schema = request.param != "bare"
    return connect


@pytest.fixture(
    params=[{}, pytest.param({"max_batch_rows": 1}, marks=pytest.mark.slow)], ids=["one batch", "one by one"]
)
def source(request):
    """A source's settings, under which a test must hold however the batches fall."""
    return request.param
