"""These are a Kafka source's settings. No message here quotes a value, which may be a secret."""

import os
import re
from datetime import timedelta
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from lakewright.config.table import Settings
from lakewright.config.values import Duration, Text, is_address, require

Truncates = Literal["apply", "ignore"]
UNAVAILABLE_VALUE = "__debezium_unavailable_value"

# Reading each message once rests on these.
_RESERVED_PROPERTIES = {
    "auto.offset.reset", "auto.commit.enable", "bootstrap.servers", "enable.auto.commit", "enable.auto.offset.store",
    "enable.partition.eof", "group.id", "isolation.level", "metadata.broker.list",
}  # fmt: skip
_MECHANISM = ("sasl.mechanism", "sasl.mechanisms")
_MSK_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com\b")
_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_NOT_A_TOPIC = "a topic's name is up to 249 letters, digits, dots, hyphens and underscores"


def _joined(servers: object) -> object:
    return ",".join(map(str, servers)) if isinstance(servers, list | tuple) else servers


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _refuse_reserved(properties: dict[str, SecretStr]) -> dict[str, SecretStr]:
    if taken := _RESERVED_PROPERTIES.intersection(name.removeprefix("topic.") for name in properties):
        raise ValueError(f"{min(taken)} is set by the source itself; leave it out")
    return properties


_SecretText = Annotated[SecretStr, BeforeValidator(_as_text, json_schema_input_type=SecretStr | bool | float)]
_ServerList = Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[str]), Field(min_length=1)]
_NO_LOGIN = require(lambda text: "@" not in text, "give host:port only; a user and password go under `properties`")
_HTTP = require(lambda url: is_address(url.get_secret_value(), "http", "https"), "not an http or https URL")


class RegistrySettings(Settings):
    """The registry speaks Confluent's REST API. A bare URL stands for `url`."""

    url: Annotated[SecretStr, _HTTP]
    username: str | None = None
    password: _SecretText | None = None
    token: SecretStr | None = None
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    @model_validator(mode="after")
    def _one_login(self) -> Self:
        if self.token and self.username:
            raise ValueError("give `username` and `password`, or `token`, but not both")
        return self


def _registry(value: object) -> object:
    """Left to the union, a wrong setting would be reported once for each of its members."""
    if value == "glue":
        return value
    return RegistrySettings.model_validate({"url": value} if isinstance(value, str) else value)


_Registry = Annotated[RegistrySettings | Literal["glue"], BeforeValidator(_registry, RegistrySettings | str)]


class AwsSettings(Settings):
    """These serve MSK's IAM login and Glue Schema Registry. Credentials come from where AWS's own tools look."""

    region: Text | None = None
    profile: Text | None = None


class KafkaSettings(Settings):
    """A Kafka source reads one topic. `properties` are librdkafka's own, such as those of SASL and TLS."""

    bootstrap_servers: Annotated[_ServerList, _NO_LOGIN]
    topic: Annotated[str, require(_TOPIC.fullmatch, _NOT_A_TOPIC)]
    group: Text | None = None
    properties: Annotated[dict[str, _SecretText], AfterValidator(_refuse_reserved)] = Field(default_factory=dict)
    schema_registry: _Registry | None = None
    aws: AwsSettings = AwsSettings()
    timeout: Duration = timedelta(seconds=15)
    keys_may_move: bool = False
    truncates: Truncates = "apply"
    unavailable_value: Text = UNAVAILABLE_VALUE

    @property
    def uses_msk_iam(self) -> bool:
        return any(self.properties.get(name) == SecretStr("AWS_MSK_IAM") for name in _MECHANISM)

    @property
    def aws_region(self) -> str | None:
        in_host = (found := _MSK_HOST.search(self.bootstrap_servers)) and found[1]
        return self.aws.region or in_host or os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
