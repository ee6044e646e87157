"""This module fetches schemas from AWS Glue Schema Registry, by the id of their version."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, ConnectionError, HTTPClientError

from lakewright.config.kafka import KafkaSettings
from lakewright.errors import ConfigError, StorageError
from lakewright.sources.codecs.avro.framing import SchemaId
from lakewright.sources.codecs.messages import DecodeError

_THROTTLED = "ThrottlingException"


@dataclass
class GlueRegistry:
    settings: KafkaSettings
    _versions: dict[SchemaId, Any] = field(default_factory=dict)

    def schemas(self, schema_id: SchemaId, is_key: bool) -> list[str]:
        """Return the one schema, as Glue has no references. Raise DecodeError if there is no such schema."""
        if (kind := self.data_format(schema_id)) != "AVRO":
            raise DecodeError(f"schema {schema_id} is of type {kind:.20}, not Avro")
        return [self._versions[schema_id]["SchemaDefinition"]]

    def data_format(self, schema_id: SchemaId) -> str:
        if not schema_id.is_glue:
            raise DecodeError("it is framed for Confluent's registry, and `schema_registry` is glue")
        if schema_id not in self._versions:
            self._versions[schema_id] = self._fetch(schema_id)
        return str(self._versions[schema_id]["DataFormat"])

    @cached_property
    def _client(self) -> Any:
        # The source's next run is the retry, so `timeout` bounds the wait.
        seconds = self.settings.timeout.total_seconds()
        limits = Config(connect_timeout=seconds, read_timeout=seconds, retries={"total_max_attempts": 1})
        session = botocore.session.Session(profile=self.settings.aws.profile)
        return session.create_client("glue", self.settings.aws_region, config=limits)

    def _fetch(self, schema_id: SchemaId) -> Any:
        try:
            return self._client.get_schema_version(SchemaVersionId=str(schema_id))
        except ClientError as error:
            code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code == "EntityNotFoundException":
                region = self._client.meta.region_name
                raise DecodeError(f"Glue Schema Registry has no schema version {schema_id} in {region}") from None
            if code == _THROTTLED or status == 429 or status >= 500:
                raise _unreachable(code) from None
            raise ConfigError(f"Glue Schema Registry refused us: {code}. Allow glue:GetSchemaVersion.") from None
        except (ConnectionError, HTTPClientError) as error:
            raise _unreachable(type(error).__name__) from None
        except BotoCoreError as error:
            remedy = "Check `aws` under `kafka`, and the AWS_ variables."
            raise ConfigError(f"Glue Schema Registry cannot be asked ({type(error).__name__}). {remedy}") from None


def _unreachable(cause: str) -> StorageError:
    return StorageError(f"Glue Schema Registry does not answer: {cause}. Nothing was taken; run this again.")
