"""All of a process's sources on one Kafka cluster share its clients.

A client costs a thread for each broker, and a consumer a queue as well. So an idle source has neither: one admin
client tells whether anything is new, and a consumer is lent only for the time of a read.
"""

import re
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, ClassVar

from lakewright.config.kafka import KafkaSettings
from lakewright.errors import ConfigError, LakewrightError, StorageError
from lakewright.text import get_logger

try:
    import confluent_kafka as kafka
    from confluent_kafka import admin
except ImportError:
    raise ConfigError("A Kafka source needs confluent-kafka: pip install 'lakewright[kafka]'.") from None

__all__ = ["Cluster", "NoTopicError", "TopicState", "connection_key", "kafka"]

_log = get_logger(__name__)

_OFFSET: Any = admin.OffsetSpec  # type: ignore[attr-defined]
_SECRET = re.compile(r"password|secret|token|passphrase|jaas|\.pem$|\.config$")
_REFUSALS = (kafka.KafkaError._AUTHENTICATION, kafka.KafkaError._SSL, kafka.KafkaError.TOPIC_AUTHORIZATION_FAILED)
_MOST_CONSUMERS = 4
_MIRROR_SECONDS = 3

# librdkafka's own log would go to the terminal, and its errors reach ours anyway.
_CLIENT = {"client.id": "lakewright", "log_level": 0, "allow.auto.create.topics": False, "enable.metrics.push": False}
_CONSUMER = {
    "queued.max.messages.kbytes": 16 * 1024,
    "fetch.queue.backoff.ms": 5,
    "fetch.wait.max.ms": 20,  # the next borrower's first fetch waits for the last one's
    "check.crcs": True,
}
_ONCE_EACH = {
    "group.id": "lakewright",  # the client wants one, but never joins it
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
}


class NoTopicError(ConfigError):
    """The cluster has no topic of that name, or none yet."""


@dataclass(frozen=True, slots=True)
class TopicState:
    """A topic as it was at the time `at`, in epoch milliseconds. Its `ends` stop before any open transaction."""

    name: str
    id: str
    ends: Mapping[int, int]
    at: float


def connection_key(settings: KafkaSettings) -> tuple[object, ...]:
    """Return what two sources must agree on to share clients and messages: the same cluster and the same login."""
    properties = sorted((name, value.get_secret_value()) for name, value in settings.properties.items())
    return settings.bootstrap_servers, settings.timeout, settings.aws.region, settings.aws.profile, *properties


class Cluster:
    _shared: ClassVar[dict[tuple[object, ...], "Cluster"]] = {}
    _guard: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, settings: KafkaSettings) -> None:
        self.timeout = settings.timeout.total_seconds()
        self._servers, self._key = settings.bootstrap_servers, connection_key(settings)
        self._properties = {name: value.get_secret_value() for name, value in settings.properties.items()}
        self._login: Mapping[str, object] = {}
        if settings.uses_msk_iam:
            from lakewright.sources.kafka.msk import IamLogin  # needs the `msk` extra

            self._login = IamLogin(settings).properties
            self._properties.pop("sasl.mechanism", None)  # which is another name for one of the login's
        self._users = 0
        # Each idle consumer comes with the id and partition count of each topic, as it knows them.
        self._idle: list[tuple[Any, dict[str, tuple[str, int]]]] = []
        self._lendable = threading.Semaphore(_MOST_CONSUMERS)
        self._last_error: tuple[float, Any] | None = None
        self._admin = self._client(admin.AdminClient, {}, {})

    @classmethod
    def join(cls, settings: KafkaSettings) -> "Cluster":
        """Return the shared clients for these settings. Call `leave` when done with them."""
        with cls._guard:
            cluster = cls._shared.get(connection_key(settings)) or cls(settings)
            cluster._users += 1
            return cls._shared.setdefault(cluster._key, cluster)

    def leave(self) -> None:
        with self._guard:
            self._users -= 1
            if self._users:
                return
            del self._shared[self._key]
        while self._idle:
            self._idle.pop()[0].close()
        del self._admin  # it has no `close`, and its callback would keep it alive

    def topic(self, name: str) -> TopicState:
        at = time.time() * 1000
        asked = self._admin.describe_topics(kafka.TopicCollection([name]), request_timeout=self.timeout)
        try:
            found = self._answer(asked[name], name)
        except StorageError:
            refusal = asked[name].exception() if asked[name].done() else None
            if refusal and refusal.args[0].code() == kafka.KafkaError.UNKNOWN_TOPIC_OR_PART:
                raise NoTopicError(
                    f"Kafka at {self._servers} has no topic {name!r}. Check its name. If that is right and its table "
                    "is still empty, create the topic, or Debezium will with the first row."
                ) from None
            raise
        partitions = sorted(partition.id for partition in found.partitions)
        ends = self._offsets(name, dict.fromkeys(partitions, _OFFSET.latest()))
        return TopicState(name, str(found.topic_id) if found.topic_id.get_least_significant_bits() else "", ends, at)

    def starts(self, topic: TopicState) -> dict[int, int]:
        """Return the first offset that each partition still has."""
        return self._offsets(topic.name, dict.fromkeys(topic.ends, _OFFSET.earliest()))

    def offsets_at(self, topic: TopicState, millis: int) -> dict[int, int]:
        found = self._offsets(topic.name, dict.fromkeys(topic.ends, _OFFSET.for_timestamp(millis)))
        return {partition: topic.ends[partition] if offset < 0 else offset for partition, offset in found.items()}

    def mirror(self, group: str, topic: str, offsets: Mapping[int, int]) -> None:
        """Copy offsets to a group. The broker refuses if it has members, so no other consumer is ever moved."""
        places = [kafka.TopicPartition(topic, partition, offset) for partition, offset in offsets.items()]
        seconds = min(self.timeout, _MIRROR_SECONDS)
        request = [kafka.ConsumerGroupTopicPartitions(group, places)]
        try:
            asked = self._admin.alter_consumer_group_offsets(request, request_timeout=seconds)[group]
            errors = [place.error for place in asked.result(seconds + 1).topic_partitions if place.error]
        except (kafka.KafkaException, TimeoutError) as error:
            errors = list(error.args) or ["timed out"]
        if errors:
            cause = self._redacted(errors[0])
            _log.warning("The offsets of %s were not mirrored to the group %s: %s", topic, group, cause)

    @contextmanager
    def consumer(self, topic: TopicState) -> Iterator[Any]:
        """Lend a consumer. If all are lent this waits, which is never longer than a read takes."""
        with self._lendable, ExitStack() as unless_returned:
            layout = (topic.id, len(topic.ends))
            with self._guard:
                client, layouts = self._idle.pop() if self._idle else (None, {})
            # Its picture of a topic that was recreated, or has gained partitions, would stay stale for minutes.
            if client is None or layouts.get(topic.name, layout) != layout:
                if client is not None:
                    client.close()
                client, layouts = self._client(kafka.Consumer, _CONSUMER, _ONCE_EACH), {}
            unless_returned.callback(client.close)
            try:
                if topic.name not in layouts:  # Unasked, the client looks for a new topic only once a second.
                    client.list_topics(topic.name, timeout=self.timeout)
                yield client
                client.unassign()  # which also empties its queue
            except kafka.KafkaException as error:
                raise self.failure(error.args[0], topic.name) from None
            unless_returned.pop_all()
            self._idle.append((client, layouts | {topic.name: layout}))

    def failure(self, error: Any, topic: str) -> LakewrightError:
        """Return what to raise for a client's error. None stands for silence."""
        code = error and error.code()
        if code in _REFUSALS:
            return ConfigError(f"Kafka at {self._servers} refused us: {self._redacted(error)}. Check `properties`.")
        if code in (None, kafka.KafkaError._TIMED_OUT, kafka.KafkaError._TRANSPORT):
            error = self._recent_error() or error or "no answer"
        return StorageError(
            f"Topic {topic!r} cannot be read from Kafka at {self._servers} within {self.timeout:g} s: "
            f"{self._redacted(error)}. Nothing was taken; check `bootstrap_servers`, or run this again once it is up."
        )

    def _client(self, kind: Any, defaults: Mapping[str, object], fixed: Mapping[str, object]) -> Any:
        own = {"bootstrap.servers": self._servers, "error_cb": self._note_error}
        try:
            return kind({**_CLIENT, **defaults, **self._properties, **self._login, **fixed, **own})
        except (kafka.KafkaException, TypeError, ValueError) as error:
            raise ConfigError(f"its Kafka `properties` are refused: {self._redacted(error.args[0])}.") from None

    def _note_error(self, error: Any) -> None:
        if error.code() != kafka.KafkaError._ALL_BROKERS_DOWN:  # the one before it says why
            self._last_error = (time.monotonic(), error)

    def _recent_error(self) -> Any:
        last = self._last_error
        return last[1] if last and time.monotonic() - last[0] < self.timeout + 60 else None

    def _offsets(self, topic: str, specs: Mapping[int, Any]) -> dict[int, int]:
        deadline = time.monotonic() + self.timeout
        isolation = kafka.IsolationLevel.READ_COMMITTED
        while True:
            request = {kafka.TopicPartition(topic, partition): spec for partition, spec in specs.items()}
            asked = self._admin.list_offsets(request, isolation_level=isolation, request_timeout=self.timeout)
            try:
                return dict(sorted((place.partition, self._answer(asked[place], topic).offset) for place in asked))
            except StorageError:
                if (left := deadline - time.monotonic()) < 0.2:
                    raise
            # The client asks the leaders that it knows of, and a partition may be new or have moved since.
            time.sleep(0.1)
            with suppress(kafka.KafkaException):
                self._admin.list_topics(topic, timeout=left)

    def _answer(self, answer: Future[Any], topic: str) -> Any:
        began = time.monotonic()
        while time.monotonic() - began < self.timeout + 1:
            self._admin.poll(0)
            try:
                return answer.result(0.2)
            except TimeoutError:
                # The client would go on trying a wrong password until the time is up.
                if (error := self._recent_error()) and error.code() == kafka.KafkaError._AUTHENTICATION:
                    self._last_error = None
                    raise self.failure(error, topic) from None
            except kafka.KafkaException as error:
                raise self.failure(error.args[0], topic) from None
        raise self.failure(None, topic)

    def _redacted(self, error: Any) -> str:
        text = error.str() if isinstance(error, kafka.KafkaError) else str(error)
        for name, value in self._properties.items():
            if value and _SECRET.search(name):
                text = text.replace(value, "***")
        return " ".join(text.split()).rstrip(".")
