"""A destination is one entry of `alerts.notify`. Its URL is a secret, which only this module and Apprise see."""

import hashlib
import logging
import re
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from pydantic import SecretStr

from lakewright.errors import ConfigError, RetryableError
from lakewright.monitoring.messages import Message

if TYPE_CHECKING:
    from apprise import NotifyBase

SEND_SECONDS = 15


@dataclass(frozen=True)
class Destination:
    number: int  # its place in the list, from 1
    url: SecretStr

    @cached_property
    def id(self) -> str:
        # The hash is slow, as the URL may hold a password that could be guessed.
        secret = self.url.get_secret_value().encode(errors="surrogateescape")
        return hashlib.pbkdf2_hmac("sha256", secret, b"lakewright", 20_000).hex()

    @property
    def name(self) -> str:
        return f"entry {self.number} of `alerts.notify`"

    def check(self) -> None:
        """Raise if Apprise cannot use the URL. Nothing is sent."""
        self._service()

    def send(self, message: Message) -> None:
        from apprise import Apprise

        with Apprise(self._service()).notify(
            message.body, message.title, message.tone, body_format="text", interpret_escapes=False, timeout=SEND_SECONDS
        ) as result:
            if result:
                return
            status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
        answer = f"answered with status {status[1]}" if status else "could not be reached, or refused the message"
        raise RetryableError(f"The service of {self.name} {answer}.")

    def _service(self) -> "NotifyBase":
        from apprise import Apprise, OverflowMode

        # Apprise masks only the secrets that it recognises, and a webhook's path is none of those.
        logging.getLogger("apprise").propagate = False
        url = self.url.get_secret_value().strip()
        try:
            service = Apprise.instantiate(url) or Apprise.instantiate(_as_webhook(url))
        except ValueError:
            service = None
        if service is None:
            raise ConfigError(f"Apprise cannot use {self.name}. Check its scheme, and that no part of it is missing.")
        if service.overflow_mode == OverflowMode.UPSTREAM:  # a service would refuse a long message, at every retry
            service.overflow_mode = OverflowMode.TRUNCATE
        return service


def _as_webhook(url: str) -> str:
    """Rewrite a plain web address as the URL by which Apprise posts JSON to it."""
    parts = urlsplit(url)
    query = "&".join(f"-{pair}" for pair in parts.query.split("&") if pair)
    scheme = {"http": "json", "https": "jsons"}.get(parts.scheme)
    return parts._replace(scheme=scheme, query=query).geturl() if scheme else url
