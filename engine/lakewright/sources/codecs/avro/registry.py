"""A client of Confluent's schema registry API, for the one thing that a consumer needs: a schema by its id."""

import base64
import json
import ssl
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from lakewright.config.kafka import RegistrySettings
from lakewright.errors import ConfigError, StorageError
from lakewright.sources.codecs.messages import DecodeError

_MOST_BYTES = 4 * 2**20
_MOST_REFERENCES = 200
_NOT_FOUND = (40401, 40402, 40403)  # a subject, a version, a schema


@dataclass(frozen=True)
class Registry:
    """Relative paths start at `folder`."""

    settings: RegistrySettings
    folder: Path
    timeout: float

    def schemas(self, schema_id: int) -> list[str]:
        """The Avro schemas that this one refers to, and then itself. Raise DecodeError if there is no such schema."""
        texts: list[str] = []
        seen: set[str] = set()

        def add(path: str) -> None:
            seen.add(path)
            if len(seen) > _MOST_REFERENCES:
                raise DecodeError(f"schema {schema_id} refers to over {_MOST_REFERENCES} others")
            if (answer := self._get(path)) is None:
                raise DecodeError(f"the schema registry has no schema {schema_id}, or lacks one that it refers to")
            if (kind := answer.get("schemaType") or "AVRO") != "AVRO":
                raise DecodeError(f"schema {schema_id} is of type {kind!s:.20}, not Avro")
            for reference in answer.get("references") or ():
                # A version that was deleted since still describes old messages.
                inner = f"subjects/{quote(reference['subject'], safe='')}/versions/{int(reference['version'])}"
                if f"{inner}?deleted=true" not in seen:
                    add(f"{inner}?deleted=true")
            texts.append(answer["schema"])

        try:
            add(f"schemas/ids/{schema_id}")
        except (KeyError, TypeError, AttributeError):
            raise self._not_a_registry() from None
        return texts

    @property
    def _address(self) -> str:
        parts = urlsplit(self.settings.url.get_secret_value())
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"

    def _get(self, path: str) -> Any:
        request = urllib.request.Request(f"{self._address}/{path}")
        request.add_header("Accept", "application/vnd.schemaregistry.v1+json, application/json")
        if authorization := self._authorization():
            request.add_unredirected_header("Authorization", authorization)
        context, deadline = self._tls(), time.monotonic() + self.timeout
        try:
            try:
                response = urllib.request.urlopen(request, timeout=self.timeout, context=context)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                status, body = response.status, bytearray()
                while len(body) <= _MOST_BYTES and (more := response.read1(2**16)):
                    body += more
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
        except (OSError, HTTPException) as error:
            raise self._unreachable(str(getattr(error, "reason", error))) from None
        except ValueError:  # its message would quote the header
            raise ConfigError("the schema registry's `url` or `token` has a character that HTTP forbids.") from None
        if status in (401, 403):
            raise ConfigError(f"the schema registry at {self._address} refused the login (HTTP {status}). Correct it.")
        if status == 429 or status >= 500:
            raise self._unreachable(f"HTTP {status}")
        if len(body) > _MOST_BYTES:
            raise DecodeError(f"its schema has over {_MOST_BYTES // 2**20} MiB")
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            raise self._not_a_registry() from None
        if status != 200 and answer["error_code"] not in _NOT_FOUND:
            raise self._not_a_registry()
        return answer if status == 200 else None

    def _authorization(self) -> str | None:
        settings, parts = self.settings, urlsplit(self.settings.url.get_secret_value())
        if settings.token:
            return f"Bearer {settings.token.get_secret_value()}"
        user = settings.username or unquote(parts.username or "")
        password = settings.password.get_secret_value() if settings.password else unquote(parts.password or "")
        return f"Basic {base64.b64encode(f'{user}:{password}'.encode()).decode()}" if user else None

    def _tls(self) -> ssl.SSLContext | None:
        settings = self.settings
        if not self._address.startswith("https"):
            return None
        try:
            context = ssl.create_default_context(cafile=settings.ca_file and self.folder / settings.ca_file)
            if settings.certificate_file:
                key = self.folder / settings.key_file if settings.key_file else None
                context.load_cert_chain(self.folder / settings.certificate_file, key, password="")
        except OSError as error:
            raise ConfigError(f"the schema registry's certificates cannot be read: {error}.") from None
        return context

    def _unreachable(self, cause: str) -> StorageError:
        return StorageError(
            f"The schema registry at {self._address} does not answer: {cause}. Nothing was taken; "
            "check `schema_registry`, or run this again once it is up."
        )

    def _not_a_registry(self) -> ConfigError:
        return ConfigError(f"{self._address} does not answer as a schema registry does. Check `schema_registry`.")
