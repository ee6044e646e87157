"""A Kafka source's settings. No message here quotes a value, which may be a secret."""

import re
from datetime import timedelta
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from lakewright.config.table import Settings
from lakewright.config.values import Duration

Truncates = Literal["apply", "ignore"]
UNAVAILABLE_VALUE = "__debezium_unavailable_value"

# Reading each message once rests on these.
_RESERVED_PROPERTIES = frozenset(
    {
        "auto.offset.reset",
        "auto.commit.enable",
        "bootstrap.servers",
        "enable.auto.commit",
        "enable.auto.offset.store",
        "enable.partition.eof",
        "group.id",
        "isolation.level",
        "metadata.broker.list",
    }
)


def _joined(servers: object) -> object:
    return ",".join(map(str, servers)) if isinstance(servers, list | tuple) else servers


def _servers(servers: str) -> str:
    if "@" in servers:
        raise ValueError("give host:port only; a user and password go under `properties`")
    return servers


def _topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name):
        raise ValueError("a topic's name is up to 249 letters, digits, dots, hyphens and underscores")
    return name


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool | int | float) else value


def _refuse_reserved(properties: dict[str, SecretStr]) -> dict[str, SecretStr]:
    if taken := _RESERVED_PROPERTIES.intersection(name.removeprefix("topic.") for name in properties):
        raise ValueError(f"{min(taken)} is set by the source itself; leave it out")
    return properties


def _registry_url(url: SecretStr) -> SecretStr:
    try:
        parts = urlsplit(url.get_secret_value())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("not an http or https URL")
    return url


class RegistrySettings(Settings):
    """A schema registry with Confluent's REST API. A bare URL stands for `url`."""

    url: Annotated[SecretStr, AfterValidator(_registry_url)]
    username: str | None = None
    password: Annotated[SecretStr, BeforeValidator(_as_text)] | None = None
    token: SecretStr | None = None
    ca_file: str | None = None
    certificate_file: str | None = None
    key_file: str | None = None

    @model_validator(mode="after")
    def _one_login(self) -> Self:
        if self.token and self.username:
            raise ValueError("give `username` and `password`, or `token`, but not both")
        return self


def _url_alone(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


class KafkaSettings(Settings):
    """One topic. `properties` are librdkafka's own, such as those of SASL and TLS."""

    bootstrap_servers: Annotated[str, BeforeValidator(_joined), Field(min_length=1), AfterValidator(_servers)]
    topic: Annotated[str, AfterValidator(_topic)]
    group: Annotated[str, Field(min_length=1)] | None = None
    properties: Annotated[
        dict[str, Annotated[SecretStr, BeforeValidator(_as_text)]], AfterValidator(_refuse_reserved)
    ] = Field(default_factory=dict)
    schema_registry: Annotated[RegistrySettings | None, BeforeValidator(_url_alone)] = None
    timeout: Duration = timedelta(seconds=15)
    keys_may_move: bool = False
    truncates: Truncates = "apply"
    unavailable_value: Annotated[str, Field(min_length=1)] = UNAVAILABLE_VALUE
