"""Trino on loopback, with its Hudi connector alone. It fetches Trino from Maven, and Java from conda-forge."""

import json
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from tempfile import TemporaryDirectory

from tests.catalog.metastore import QUICK_JAVA, wait_for_port
from tests.s3.server import free_port
from tests.spark.judge import CACHE

RELEASE, JAVA = "476", "24"


class TrinoError(Exception):
    pass


class Trino:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}/v1/statement"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def sql(self, statement):
        headers = {"X-Trino-User": "tests", "X-Trino-Catalog": "hudi", "X-Trino-Time-Zone": "UTC"}
        headers["X-Trino-Client-Capabilities"] = "PARAMETRIC_DATETIME"
        request, rows = urllib.request.Request(self._url, statement.encode(), headers), []
        while request:
            with self._open(request, timeout=300) as response:
                reply = json.load(response)
            if "error" in reply:
                raise TrinoError(reply["error"].get("message") or reply["error"]["errorName"])
            rows += map(tuple, reply.get("data") or ())
            request = reply.get("nextUri")
        return rows


def fetch_trino():
    home = CACHE / f"trino-server-{RELEASE}"
    if not home.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=CACHE) as scratch:
            artifact = f"-Dartifact=io.trino:trino-server:{RELEASE}:tar.gz"
            subprocess.run(["mvn", "-q", "-B", "dependency:copy", artifact, f"-DoutputDirectory={scratch}"], check=True)
            subprocess.run(["tar", "xzf", f"{home.name}.tar.gz"], cwd=scratch, check=True)
            (CACHE / scratch / home.name).rename(home)
    return home


def fetch_java():
    java = CACHE / f"java-{JAVA}" / "bin" / "java"
    if not java.exists():
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", *options, "--prefix", java.parents[1], f"openjdk={JAVA}"], check=True)
    return java


@contextmanager
def running_trino(folder, metastore_port):
    home, port, log = fetch_trino(), free_port(), folder / "trino.log"
    (folder / "etc" / "catalog").mkdir(parents=True)
    (folder / "plugin").mkdir()
    (folder / "plugin" / "hudi").symlink_to(home / "plugin" / "hudi")
    (folder / "secrets-plugin").mkdir()
    server = {
        "node.environment": "tests",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "node.external-address": "127.0.0.1",
        "http-server.http.port": port,
        "discovery.uri": f"http://127.0.0.1:{port}",
        "web-ui.enabled": "false",
    }
    connector = {
        "connector.name": "hudi",
        "hive.metastore.uri": f"thrift://127.0.0.1:{metastore_port}",
        "hive.metastore.thrift.client.read-timeout": "2m",
        "fs.hadoop.enabled": "true",  # for a local disk
    }
    for name, settings in (("config", server), ("catalog/hudi", connector)):
        (folder / "etc" / f"{name}.properties").write_text(
            "".join(f"{key}={value}\n" for key, value in settings.items())
        )
    options = ["-Xmx2g", "-XX:ReservedCodeCacheSize=256m", "-Djdk.attach.allowAttachSelf=true", "-Duser.timezone=UTC"]
    command = [fetch_java(), *QUICK_JAVA, *options, "-Dconfig=etc/config.properties", "-cp", home / "lib" / "*"]
    with log.open("wb") as output:
        process = subprocess.Popen([*command, "io.trino.server.TrinoServer"], cwd=folder, stdout=output, stderr=output)
    try:
        wait_for_port(port, process, log)
        yield _once_ready(Trino(port), process, log)
    finally:
        process.kill()
        process.wait()


def _once_ready(trino, process, log):
    give_up = time.monotonic() + 600
    while process.poll() is None and time.monotonic() < give_up:
        with suppress(TrinoError, OSError):
            trino.sql("SELECT count(*) FROM hudi.information_schema.schemata")
            return trino
        time.sleep(1)
    raise RuntimeError(f"Trino did not start:\n{log.read_text()[-4000:]}")
