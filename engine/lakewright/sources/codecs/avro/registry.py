"""This module fetches Avro schemas from a schema registry, through Confluent's client."""

import re
import ssl
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from lakewright.config.kafka import RegistrySettings
from lakewright.errors import ConfigError, LakewrightError, StorageError
from lakewright.sources.codecs.avro.framing import SchemaId
from lakewright.sources.codecs.messages import DecodeError

_MOST_REFERENCES, _MOST_BYTES = 200, 4 * 2**20
_NOT_FOUND = (40401, 40402, 40403)  # a subject, a version, a schema

try:
    from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
    from confluent_kafka.schema_registry.error import SchemaRegistryError
    from httpx2 import LocalProtocolError, TransportError
except ImportError:
    raise ConfigError("A schema registry needs Confluent's client: pip install 'lakewright[kafka]'.") from None


@dataclass(frozen=True)
class Registry:
    """This looks up the schemas of a topic's messages. Relative paths in its settings start at `folder`."""

    settings: RegistrySettings
    folder: Path
    timeout: float
    topic: str

    def schemas(self, schema_id: SchemaId, is_key: bool) -> list[str]:
        """Return the schemas that this one refers to, and then itself. Raise DecodeError if there is no such schema."""
        if schema_id.is_glue:
            raise DecodeError("it is framed for Glue Schema Registry. Set `schema_registry: glue`")
        subject = f"{self.topic}-{'key' if is_key else 'value'}"
        texts: list[str] = []
        seen: set[tuple[str, int]] = set()

        def add(schema: Schema, context: str) -> None:
            if (kind := schema.schema_type or "AVRO") != "AVRO":
                raise DecodeError(f"schema {schema_id} is of type {kind!s:.20}, not Avro")
            for reference in schema.references or ():
                name = str(reference.subject)
                if (version := (name if _context_of(name) else context + name, int(reference.version or 0))) in seen:
                    continue
                seen.add(version)
                if len(seen) > _MOST_REFERENCES:
                    raise DecodeError(f"schema {schema_id} refers to over {_MOST_REFERENCES} others")
                # A version that was deleted since still describes old messages.
                add(client.get_version(*version, deleted=True).schema, _context_of(version[0]))
            if schema.schema_str is None:
                raise self._not_a_registry()
            if len(schema.schema_str) > _MOST_BYTES:
                raise DecodeError(f"its schema has over {_MOST_BYTES // 2**20} MiB")
            texts.append(schema.schema_str)

        with self._connect() as client, self._explaining_errors(schema_id), self._deadline(client):
            add(*_look_up(client, schema_id, subject))
        return texts

    @property
    def _address(self) -> str:
        """The URL has its login taken out, as errors and the client's log quote it."""
        parts = urlsplit(self.settings.url.get_secret_value())
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def _connect(self) -> SchemaRegistryClient:
        # The source's next run is the retry, so `timeout` bounds the wait.
        options = {"url": self._address, "timeout": self.timeout, "max.retries": 0}
        try:
            return SchemaRegistryClient(options | self._login() | self._certificates())
        except OSError as error:
            raise ConfigError(f"the schema registry's certificates cannot be read: {error}.") from None

    @contextmanager
    def _deadline(self, client: SchemaRegistryClient) -> Iterator[None]:
        """The client's own timeout is for each read, so a reply that trickles in would never end."""
        timer, deadline = threading.Timer(self.timeout, client.close), time.monotonic() + self.timeout
        timer.start()
        try:
            yield
        except Exception as error:
            raise (self._unreachable("timed out") if time.monotonic() >= deadline else error) from None
        finally:
            timer.cancel()

    def _login(self) -> dict[str, str]:
        settings, url = self.settings, urlsplit(self.settings.url.get_secret_value())
        if settings.token:
            return {
                "bearer.auth.credentials.source": "STATIC_TOKEN",
                "bearer.auth.token": settings.token.get_secret_value(),
                "bearer.auth.logical.cluster": "",
            }
        user = settings.username or unquote(url.username or "")
        password = settings.password.get_secret_value() if settings.password else unquote(url.password or "")
        return {"basic.auth.user.info": f"{user}:{password}"} if user else {}

    def _certificates(self) -> dict[str, str | None]:
        """Left to itself the client would trust certifi's authorities, and not those that this machine does."""
        settings, machine = self.settings, ssl.get_default_verify_paths()
        authorities = str(self.folder / settings.ca_file) if settings.ca_file else machine.cafile or machine.capath
        options: dict[str, str | None] = {"ssl.ca.location": authorities}
        if settings.certificate_file:
            options["ssl.certificate.location"] = str(self.folder / settings.certificate_file)
            options["ssl.key.location"] = settings.key_file and str(self.folder / settings.key_file)
            options["ssl.key.password"] = ""  # with none, OpenSSL would ask the terminal for one
        return options

    @contextmanager
    def _explaining_errors(self, schema_id: SchemaId) -> Iterator[None]:
        """No error is chained, as the client's may quote the token or the registry's reply."""
        try:
            yield
        except (DecodeError, LakewrightError):
            raise
        except SchemaRegistryError as error:
            raise self._refusal(error, schema_id) from None
        except (LocalProtocolError, UnicodeEncodeError):
            raise ConfigError("the schema registry's `url` or `token` has a character that HTTP forbids.") from None
        except TransportError as error:
            raise self._unreachable(str(error) or type(error).__name__) from None
        except Exception:  # the client raises nearly anything for a reply of another shape
            raise self._not_a_registry() from None

    def _refusal(self, error: SchemaRegistryError, schema_id: SchemaId) -> Exception:
        status = error.http_status_code
        if status in (401, 403):
            return ConfigError(f"the schema registry at {self._address} refused the login (HTTP {status}). Correct it.")
        if status == 429 or status >= 500:
            return self._unreachable(f"HTTP {status}")
        if error.error_code in _NOT_FOUND:
            return DecodeError(f"the schema registry has no schema {schema_id}, or lacks one that it refers to")
        return self._not_a_registry()

    def _unreachable(self, cause: str) -> StorageError:
        remedy = "Nothing was taken; check `schema_registry`, or run this again once it is up."
        return StorageError(f"The schema registry at {self._address} does not answer: {cause}. {remedy}")

    def _not_a_registry(self) -> ConfigError:
        return ConfigError(f"{self._address} does not answer as a schema registry does. Check `schema_registry`.")


def _look_up(client: SchemaRegistryClient, schema_id: SchemaId, subject: str) -> tuple[Schema, str]:
    """Return the schema, and the context of its references. Each context has its own ids, so the subject decides."""
    if not isinstance(number := schema_id.value, int):
        return client.get_schema_by_guid(str(schema_id)), ""
    try:
        schema = client.get_schema(number, subject)
    except SchemaRegistryError as error:
        if error.error_code not in _NOT_FOUND:
            raise
        return client.get_schema(number), ""  # its subject is not named after the topic
    try:
        versions = client.get_schema_versions(number, subject, deleted=True) if schema.references else []
    except SchemaRegistryError as error:
        if error.http_status_code != 404:  # a registry that has no contexts need not have this call
            raise
        versions = []
    return schema, _context_of(str(versions[0].subject)) if versions else ""


def _context_of(subject: str) -> str:
    """Return the `:.name:` that a subject begins with, unless it is of the default context."""
    return "".join(re.findall(r"^:\.[^:]*:", subject))
