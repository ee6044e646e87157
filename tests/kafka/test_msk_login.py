"""AWS's signer logs in to a real broker, whose check of the token stands in for MSK's. Nothing reaches AWS."""

import os
import subprocess
from pathlib import Path

import pytest

from lakewright.errors import ConfigError
from tests.kafka.servers import kafka_jars, running_kafka
from tests.sources.topics import Follower, RealTopic

pytestmark = pytest.mark.kafka


@pytest.fixture(scope="module")
def msk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("msk")
    source = Path(__file__).with_name("IamTokens.java")
    subprocess.run(["javac", "-proc:none", "-cp", f"{kafka_jars()}/*", "-d", folder, source], check=True)
    module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    settings = {
        "sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.sasl_ssl.oauthbearer.sasl.jaas.config": f"{module} required;",
        "listener.name.sasl_ssl.oauthbearer.sasl.server.callback.handler.class": "IamTokens",
    }
    with running_kafka(folder, settings) as server:
        yield server


def test_the_iam_login_signs_with_the_usual_credentials(msk, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_ENDPOINT_URL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "BOTO_CONFIG", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / name))
    (tmp_path / name).write_text("[lake]\naws_access_key_id = known\naws_secret_access_key = dummy-secret\n")
    orders = Follower(tmp_path, topic := RealTopic(msk.address, 1))
    topic.send({"id": 1})

    def ingest(**aws):
        properties = {"sasl.mechanism": "AWS_MSK_IAM", "ssl.ca.location": str(msk.certificate)}
        orders.configure("json", {"bootstrap_servers": msk.secure_address, "properties": properties, "aws": aws})
        orders.ingest()

    with pytest.raises(ConfigError, match="region is not known"):
        ingest()
    with pytest.raises(ConfigError, match="no AWS credentials"):
        ingest(region="eu-north-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unknown")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    with pytest.raises(ConfigError, match="refused us"):
        ingest(region="eu-north-1")

    ingest(region="eu-north-1", profile="lake")
    topic.send({"id": 2})
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "known")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")
    ingest()
    assert orders.rows("id") == [(1,), (2,)]
