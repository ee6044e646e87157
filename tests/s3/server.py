"""A real MinIO on loopback. tests/conftest.py makes the fixtures `s3_server` and `s3` of it."""

import os
import shutil
import socket
import subprocess
import time
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

KEY, SECRET, BUCKET = "dummy-key-id", "dummy-secret-key", "lake"


@dataclass(frozen=True)
class S3Server:
    endpoint: str

    @property
    def environment(self):
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    @cached_property
    def client(self):
        """Plain botocore, to look at the store without the code under test."""
        import botocore.session

        return botocore.session.Session().create_client(
            "s3", "us-east-1", endpoint_url=self.endpoint, aws_access_key_id=KEY, aws_secret_access_key=SECRET
        )

    def new_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:12]}"

    def keys(self, url):
        """The path of every object under a URL."""
        prefix = url.removeprefix(f"s3://{BUCKET}/") + "/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return sorted(each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", ()))


def unfinished_uploads(server, url):
    """Of the object `big` under a URL."""
    uploads = server.client.list_multipart_uploads(Bucket=BUCKET, Prefix=f"{url.rpartition('/')[2]}/big")
    return uploads.get("Uploads", [])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running_minio(folder):
    if not shutil.which("minio"):
        raise RuntimeError("There is no `minio` on PATH. Install conda-forge's minio-server, as .ci/run does.")
    address, log = f"127.0.0.1:{free_port()}", folder / "minio.log"
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", folder / "certs", folder / "data"]
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=os.environ | settings, stdout=output, stderr=output)
    try:
        server = S3Server(f"http://{address}")
        _create_bucket_once_up(server, process, log)
        yield server
    finally:
        process.kill()
        process.wait()


def _create_bucket_once_up(server, process, log):
    from botocore.exceptions import BotoCoreError, ClientError

    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        try:
            server.client.create_bucket(Bucket=BUCKET)
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
    raise RuntimeError(f"MinIO did not start: {log.read_text()}")
