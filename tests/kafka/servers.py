"""Real Kafka and Debezium on loopback. Needs Java 17 and Maven; it fetches the jars on first use."""

import json
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from tests.s3.server import free_port
from tests.spark.judge import CACHE
from tests.support.postgres import USER

KAFKA, DEBEZIUM = "4.4.0", "3.7.1.Final"
SASL_USER, SASL_PASSWORD = "reader", "dummy-password"

# Start-up is most of these servers' work, and the optimizing compiler only slows that.
_JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx768m"]
_PATIENCE = 240


def fetch_jars(name, *coordinates, without=()):
    """A folder with these artifacts and all that they need."""
    folder = CACHE / name
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{name}.lock"), tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        if not folder.exists():
            entry = "<groupId>{}</groupId><artifactId>{}</artifactId><version>{}</version>".format
            needs = "".join(f"<dependency>{entry(*each.split(':'))}</dependency>" for each in coordinates)
            Path(scratch, "pom.xml").write_text(
                f"<project><modelVersion>4.0.0</modelVersion>{entry('test', 'jars', '1')}"
                f"<dependencies>{needs}</dependencies></project>"
            )
            options = ["-DincludeScope=runtime", "-DoutputDirectory=lib", f"-DexcludeArtifactIds={','.join(without)}"]
            subprocess.run(["mvn", "-q", "-B", "dependency:copy-dependencies", *options], cwd=scratch, check=True)
            Path(scratch, "lib").rename(folder)
    return folder


def kafka_jars():
    parts = (f"org.apache.kafka:{part}:{KAFKA}" for part in ("kafka_2.13", "connect-runtime", "connect-json"))
    return fetch_jars(f"kafka-{KAFKA}", *parts, "org.slf4j:slf4j-simple:1.7.36")


def connector_jars(database):
    return fetch_jars(
        f"debezium-{database}-{DEBEZIUM}",
        f"io.debezium:debezium-connector-{database}:{DEBEZIUM}",
        without=("connect-api", "kafka-clients", "slf4j-api"),
    )


def wait_until(is_done, what, seconds=_PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := is_done()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s in vain for {what}.")
        time.sleep(0.1)
    return result


@dataclass(frozen=True)
class _Java:
    process: subprocess.Popen
    log: Path

    def wait_for(self, text):
        def is_logged():
            if self.process.poll() is not None:
                raise RuntimeError(f"The server has ended:\n{self.log.read_text()[-4000:]}")
            return text in self.log.read_text()

        wait_until(is_logged, f"{text!r} in {self.log}")


def _command(main, *arguments):
    return [*_JAVA, "-cp", f"{kafka_jars()}/*:.", main, *arguments]


@contextmanager
def _running(log, main, *arguments):
    with log.open("wb") as output:
        process = subprocess.Popen(_command(main, *arguments), stdout=output, stderr=output, cwd=log.parent)
    try:
        yield _Java(process, log)
    finally:
        process.kill()
        process.wait()


def _properties(path, settings):
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


@dataclass(frozen=True)
class KafkaServer:
    address: str
    secure_address: str  # SASL over TLS
    certificate: Path


@contextmanager
def running_kafka(folder, more_settings=None):
    """The broker also finds classes in `folder`."""
    plain, secure, controller = (f"127.0.0.1:{free_port()}" for _ in range(3))
    key, certificate, keystore = folder / "key.pem", folder / "certificate.pem", folder / "keystore.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    keystore.write_text(key.read_text() + certificate.read_text())
    login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{SASL_USER}="{SASL_PASSWORD}";'
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "log.dirs": folder / "data",
        "listeners": f"PLAINTEXT://{plain},SASL_SSL://{secure},CONTROLLER://{controller}",
        "controller.listener.names": "CONTROLLER",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
        "controller.quorum.voters": f"1@{controller}",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keystore,
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 1,
        "group.initial.rebalance.delay.ms": 0,
        "log.cleaner.backoff.ms": 200,
        "log.cleaner.dedupe.buffer.size": 2**22,
        "message.max.bytes": 2**25,
    }
    file = _properties(folder / "server.properties", settings | (more_settings or {}))
    formatting = _command("kafka.tools.StorageTool", "format", "-t", "bGFrZXdyaWdodC10ZXN0cw", "-c", file)
    subprocess.run(formatting, check=True, capture_output=True)
    with _running(folder / "kafka.log", "kafka.Kafka", file) as server:
        server.wait_for("Kafka Server started")
        yield KafkaServer(plain, secure, certificate)


@dataclass(frozen=True)
class Connect:
    url: str
    _server: _Java

    def add(self, name, settings):
        """Start a connector, or restart the one of that name with these settings. It goes on from its offset."""
        common = {
            "topic.prefix": name,
            "database.hostname": "127.0.0.1",
            "skipped.operations": "none",
            "poll.interval.ms": 50,
            "topic.creation.default.partitions": 3,
            "topic.creation.default.replication.factor": 1,
            "value.converter": "org.apache.kafka.connect.json.JsonConverter",
            "value.converter.replace.null.with.default": "false",
        }
        body = json.dumps({key: str(value) for key, value in (common | settings).items()}).encode()
        url, headers = f"{self.url}/connectors/{name}/config", {"Content-Type": "application/json"}
        request = urllib.request.Request(url, body, headers, method="PUT")
        try:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=_PATIENCE).close()
        except urllib.error.HTTPError as error:
            raise RuntimeError(error.read().decode()) from error

    def follow(self, database, prefix, settings=None):
        """Start a connector on a PostgreSQL database, and wait until it has taken its snapshot."""
        own = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "slot.name": prefix,
            "database.port": database.port,
            "database.user": USER,
            "database.dbname": database.name,
        }
        self.add(prefix, own | (settings or {}))
        streaming = f"SELECT 1 FROM pg_replication_slots WHERE slot_name = '{prefix}' AND active"
        wait_until(lambda: database.run(streaming), f"the connector {prefix} to stream; see {self._server.log}")

    def follow_mysql(self, server, prefix, settings=None):
        """Start a connector on a MySQL server, or move the one of that prefix there."""
        own = {
            "connector.class": "io.debezium.connector.mysql.MySqlConnector",
            "database.port": server.port,
            "database.user": "root",
            "database.server.id": zlib.crc32(prefix.encode()),
            "database.include.list": "shop",
            "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename": self._server.log.with_name(f"{prefix}.history"),
        }
        self.add(prefix, own | (settings or {}))


@contextmanager
def running_connect(folder, kafka):
    plugins, url = folder / "plugins", f"http://127.0.0.1:{free_port()}"
    plugins.mkdir()
    for database in ("postgres", "mysql"):
        (plugins / database).symlink_to(connector_jars(database))
    settings = {
        "bootstrap.servers": kafka.address,
        "listeners": url,
        "plugin.path": plugins,
        "plugin.discovery": "service_load",
        "offset.storage.file.filename": folder / "offsets",
        "key.converter": "org.apache.kafka.connect.json.JsonConverter",
        "value.converter": "org.apache.kafka.connect.json.JsonConverter",
    }
    file = _properties(folder / "worker.properties", settings)
    with _running(folder / "connect.log", "org.apache.kafka.connect.cli.ConnectStandalone", file) as server:
        server.wait_for("Kafka Connect started")
        yield Connect(url, server)
