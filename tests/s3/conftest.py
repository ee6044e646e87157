import pytest

from tests.s3.proxy import running_proxy


@pytest.fixture(scope="module")
def shared_proxy(s3_server):
    with running_proxy(s3_server.endpoint) as proxy:
        yield proxy


@pytest.fixture
def proxy(shared_proxy, s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", shared_proxy.endpoint)
    shared_proxy.heal()
    shared_proxy.requests, shared_proxy.faults_caused = [], 0
    return shared_proxy
