"""This module makes requests to S3, with bounded retries and with errors that name a remedy but no secret."""

import asyncio
import io
import os
import random
import threading
import time
from collections.abc import AsyncIterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import s3fs
from aiohttp import ClientError as TransferError
from botocore import exceptions as boto
from botocore.utils import parse_timestamp
from fsspec.utils import tokenize

from lakewright.errors import ConfigError, LakewrightError, StorageError
from lakewright.storage.s3.caches import BlockCache, PrefetchedRanges
from lakewright.storage.throttling import LONGEST_BACKOFF_SECONDS, ThrottledError, patience

Reply = dict[str, Any]

_ATTEMPTS, _RETRY_SECONDS, _CREDENTIAL_RENEWALS = 6, 15, 2
_CONFIG = {"connect_timeout": 5, "read_timeout": 10, "max_pool_connections": 64, "retries": {"total_max_attempts": 1}}
# No other timeout ends an upload to a store that has stopped reading.
_UPLOAD_SECONDS, _SLOWEST_BYTES_PER_SECOND = 20, 256 * 1024
_SMALL_BODY_BYTES = 2**20
# These are fewer than the connections, so that a heartbeat or a lock's renewal never queues behind data.
_BULK_AT_ONCE, _BULK_BODY_BYTES = 48, 2**14

_BOTO_FAULTS = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, s3fs.core.ResponseParserError)
_BROKEN_TRANSFER = (*_BOTO_FAULTS, TransferError, TimeoutError, ConnectionError)
_THROTTLING, _TRANSIENT_STATUSES = (429, 503), (429, 500, 502, 503, 504)
_TRANSIENT = {"RequestTimeout", "ConditionalRequestConflict", "OperationAborted", "BadDigest", "IncompleteBody"}
# The reply to a HEAD request has no body, so an expired token shows there only as the status.
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired", "400"}
_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidTokenId"}
_NO_CREDENTIALS = (boto.NoCredentialsError, boto.CredentialRetrievalError, boto.TokenRetrievalError)
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "InsufficientStorage", "507"}
_GIVE_CREDENTIALS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or pass them in storage_options."
_STILL_EXPIRED = f"the store rejected the credentials as expired, and no newer ones were found. {_GIVE_CREDENTIALS}"
_DENIED = "access is denied. Use credentials that may list the bucket, and get, put and delete the table's objects."
_OTHER_REGION = "the bucket is in another region. Set AWS_DEFAULT_REGION to the bucket's."
_EXPLANATIONS = {
    "NoSuchBucket": "the bucket does not exist. Create it, or correct its name or the endpoint.",
    "RequestTimeTooSkewed": "this machine's clock is too far from the store's. Set it right.",
    **dict.fromkeys(_BAD_CREDENTIALS, f"the store rejected the credentials as wrong or expired. {_GIVE_CREDENTIALS}"),
    **dict.fromkeys(("ExpiredToken", "TokenRefreshRequired"), _STILL_EXPIRED),
    **dict.fromkeys(("AccessDenied", "AllAccessDisabled", "403"), _DENIED),
    **dict.fromkeys(("PermanentRedirect", "AuthorizationHeaderMalformed"), _OTHER_REGION),
    **dict.fromkeys(_FULL, "the store is full. Free some space or raise the bucket's quota, then run this again."),
}

# The clients belong to the process, as their connections do: tables share them, and each takes 0.1 s to set up.
_clients: dict[str, "S3Client"] = {}


class RefusedError(StorageError):
    """The store answered with an error, whose `code` may mean something to the caller."""

    code = ""


class StoreTime:
    """Estimates the store's clock as an offset from ours. A Date header has whole seconds, so it only bounds it."""

    def __init__(self) -> None:
        self.is_known = False
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        return time.monotonic() + self._offset

    def observe(self, reply: Reply, sent: float) -> None:
        with suppress(KeyError, ValueError):
            date = parsedate_to_datetime(reply["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp()
            self._offset = min(max(self._offset, date - time.monotonic()), date + 1 - sent)
            self.is_known = True


class _UploadTimeouts:
    """Each body that is being sent has a time limit. They share one link, so more bodies each get longer."""

    def __init__(self) -> None:
        self._bodies: dict[asyncio.Timeout, tuple[float, int]] = {}

    @asynccontextmanager
    async def limit(self, size: int) -> AsyncIterator[None]:
        async with asyncio.timeout(None) as own:
            self._bodies[own] = asyncio.get_running_loop().time(), size
            try:
                for timeout, (began, each) in self._bodies.items():
                    due = began + _UPLOAD_SECONDS + len(self._bodies) * each / _SLOWEST_BYTES_PER_SECOND
                    if not timeout.expired() and due > (timeout.when() or 0):
                        timeout.reschedule(due)
                yield
            finally:
                del self._bodies[own]


class _RetryPolicy:
    """This decides, for one request, whether each failure is worth another try."""

    def __init__(self, backs_off: bool) -> None:
        self._backs_off = backs_off
        self._started = self._failing_since = time.monotonic()
        self._attempts = self._failures = self._renewals = 0

    def pause_after(self, error: Exception) -> float | None:
        """Return the seconds to wait before the next try, or None to give up."""
        now = time.monotonic()
        pause = min(0.1 * 2.0 ** min(self._attempts, 10), LONGEST_BACKOFF_SECONDS) * random.uniform(0.8, 1.2)
        self._attempts += 1
        if _code(error) in _EXPIRED:
            self._renewals += 1
            return pause if self._renewals <= _CREDENTIAL_RENEWALS else None
        if _status(error) in _THROTTLING and self._backs_off and patience.allows(now - self._started):
            self._failures, self._failing_since = 0, now
            return pause
        self._failures = self._attempts if _status(error) in _THROTTLING else self._failures + 1
        is_early = self._failures < _ATTEMPTS and now - self._failing_since < _RETRY_SECONDS
        is_transient = _status(error) in _TRANSIENT_STATUSES or _code(error) in _TRANSIENT or _is_broken_transfer(error)
        return pause if is_early and is_transient else None


class S3Client:
    """One is shared by all the tables and threads of a process that have the same settings."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.time, self.blocks, self.prefetched = StoreTime(), BlockCache(), PrefetchedRanges()
        self.probed_buckets: set[str] = set()
        self._options = options
        self._filesystem: Any = None
        self._connecting = threading.Lock()
        self._upload_timeouts = _UploadTimeouts()
        self._bulk = asyncio.Semaphore(_BULK_AT_ONCE)

    def __reduce__(self) -> tuple[object, ...]:
        return client_for, (dict(self._options),)

    def start(self, doing: str, method: str, backs_off: bool = True, /, **arguments: Any) -> Future[Reply]:
        """Make a request in the background. `doing` completes "Cannot ..." in an error. A reply's `Body` is bytes.

        Unless it `backs_off`, it waits in no queue, and throttling gets only the usual few retries.
        """
        filesystem = self._connected()
        request = self._with_retries(doing, filesystem, method, arguments, backs_off)
        return asyncio.run_coroutine_threadsafe(request, filesystem.loop)

    async def _with_retries(self, doing: str, filesystem: Any, method: str, arguments: Any, backs_off: bool) -> Reply:
        is_bulk = "Range" in arguments or len(arguments.get("Body", b"")) > _BULK_BODY_BYTES
        async with self._bulk if is_bulk and backs_off else nullcontext():
            policy = _RetryPolicy(backs_off)  # Its clock starts here, so time in the queue uses up no retries.
            while True:
                try:
                    return await self._request(filesystem, method, arguments)
                except Exception as error:
                    failure = _explained(doing, filesystem.s3.meta.endpoint_url, error)
                    has_expired, pause = _code(error) in _EXPIRED, policy.pause_after(error)
                    lacks_credentials = _code(error) in _BAD_CREDENTIALS or isinstance(error, _NO_CREDENTIALS)
                if self._filesystem is filesystem and (has_expired or lacks_credentials):
                    self._filesystem = None  # The next connection looks the credentials up again.
                if pause is None:
                    raise failure  # Out here it has no cause attached: a store's reply can quote keys and tokens.
                await asyncio.sleep(pause)
                if has_expired:
                    filesystem = await asyncio.to_thread(self._connected)

    async def _request(self, filesystem: Any, method: str, arguments: dict[str, Any]) -> Reply:
        # s3fs's call_s3 is avoided, as it has a retry loop of its own and flattens errors into OSError.
        send = getattr(filesystem.s3, method)
        model = filesystem.s3.meta.service_model.operation_model(filesystem.s3.meta.method_to_api_mapping[method])
        defaults = {**filesystem.s3_additional_kwargs, **filesystem.req_kw}
        arguments = {name: value for name, value in defaults.items() if name in model.input_shape.members} | arguments
        body, sent = arguments.get("Body"), time.monotonic()
        try:
            async with self._upload_timeouts.limit(len(body)) if body else nullcontext():
                reply: Reply = await send(**arguments)
        except boto.ClientError as error:
            self.time.observe(error.response, sent)
            raise
        self.time.observe(reply, sent)
        if "Body" in reply:
            async with (stream := reply["Body"]):
                reply["Body"] = await stream.read()
        return reply

    def _connected(self) -> Any:
        with self._connecting:
            if filesystem := self._filesystem:
                return filesystem
            try:
                ours = {"config_kwargs": _CONFIG | self._options.get("config_kwargs", {}), "skip_instance_cache": True}
                filesystem = s3fs.S3FileSystem(**{**self._options, **ours})
                filesystem.connect()
                filesystem.s3.meta.events.register_last("before-call.s3", _send_small_bodies_at_once)
                filesystem.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_time)
                self._filesystem = filesystem
                return filesystem
            except Exception as error:
                kind = type(error).__name__
        # Settings that have worked are not at fault, and a write may be under way.
        raise (StorageError if self.time.is_known else ConfigError)(
            f"Cannot set up S3 ({kind}). Check the endpoint, profile and credentials in the AWS_ variables, and that "
            f"s3fs takes the storage_options given: {', '.join(self._options) or 'none'}."
        )


def awaited(request: Future[Reply]) -> Reply:
    """Wait for a reply. An interrupt ends the request's retries too."""
    try:
        return request.result()
    except (KeyboardInterrupt, SystemExit):
        patience.end()
        raise
    finally:
        request.cancel()


def _send_small_bodies_at_once(params: dict[str, Any], **_: object) -> None:
    """botocore asks leave to send every body, which takes a round trip of its own."""
    if isinstance(body := params["body"], io.BytesIO) and len(body.getvalue()) <= _SMALL_BODY_BYTES:
        params["headers"].pop("Expect", None)


def _time(text: Any) -> Any:
    """botocore's own parser guesses the format, which takes most of the time of a listing."""
    with suppress(ValueError, AttributeError):
        if text.endswith("Z"):
            return datetime.fromisoformat(text)
        if text.endswith(" GMT"):
            return parsedate_to_datetime(text)
    return parse_timestamp(text)


def client_for(options: Mapping[str, Any]) -> S3Client:
    """Return this process's client for these settings. s3fs's own cache would miss a change of the environment."""
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    return _clients.setdefault(tokenize(os.getpid(), dict(options), environment), S3Client(options))


def _status(error: Any) -> int | None:
    """A full store may answer with a status that is otherwise worth retrying, so its status is left out."""
    is_refusal = _code(error) not in (None, *_FULL)
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode") if is_refusal else None


def _is_broken_transfer(error: BaseException) -> bool:
    # A header that cannot be sent, such as a key with a line break, comes wrapped as an HTTPClientError.
    return isinstance(error, _BROKEN_TRANSFER) and not isinstance(getattr(error, "kwargs", {}).get("error"), ValueError)


def _code(error: Any) -> str | None:
    return str(error.response.get("Error", {}).get("Code")) if isinstance(error, boto.ClientError) else None


def _explained(doing: str, endpoint: str, error: Exception) -> LakewrightError:
    if _status(error) in _THROTTLING:
        return ThrottledError(
            f"Cannot {doing} ({_code(error)}): the store is overloaded, and goes on refusing requests. "
            "Run this again later, or with fewer writers at once."
        )
    if code := _code(error):
        explanation = _EXPLANATIONS.get(code, "the store refused. Check its health and settings, then run this again.")
        refusal = RefusedError(f"Cannot {doing} ({code}): {explanation}")
        refusal.code = code
        return refusal
    if isinstance(error, _NO_CREDENTIALS):
        cause = f"no credentials were found. {_GIVE_CREDENTIALS}"
    elif _is_broken_transfer(error):
        host = urlsplit(endpoint).netloc.rpartition("@")[2]
        cause = f"the endpoint {host} is unreachable or does not answer. Check AWS_ENDPOINT_URL and the network."
    else:
        cause = "the request could not be made. Check the credentials, the AWS_ variables and storage_options."
    return StorageError(f"Cannot {doing} ({type(error).__name__}): {cause}")
