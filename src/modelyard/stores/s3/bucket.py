"""One S3 bucket: its requests, its paged listings, and what its errors mean for a stage."""

import base64
import contextlib
import functools
import hashlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aioboto3
import aiohttp
from aiobotocore.config import AioConfig
from aiobotocore.session import AioSession
from botocore import exceptions, loaders

from modelyard.errors import BlockedError, ModelyardError, TemporaryError
from modelyard.system.tasks import uninterrupted
from modelyard.system.threads import off_loop

_RIGHTS = {
    "abort_multipart_upload": "AbortMultipartUpload",
    "create_bucket": "CreateBucket",
    "delete_object": "DeleteObject",
    "get_bucket_versioning": "GetBucketVersioning",
    "get_object": "GetObject",
    "list_multipart_uploads": "ListBucketMultipartUploads",
    "list_objects_v2": "ListBucket",
}
_MISSING = ("NoSuchBucket", "NoSuchKey", "NoSuchUpload")
_BAD_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_WRONG_PLACE = ("PermanentRedirect", "AuthorizationHeaderMalformed", "InvalidBucketName")
_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
_NO_KEYS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
)


class MissingError(TemporaryError):
    """The bucket, the object or the upload is not there."""


class Bucket:
    def __init__(self, client: Any, name: str) -> None:
        self.name = name
        self._client = client

    async def call(self, operation: str, **arguments: Any) -> Any:
        with _translated(self.name, operation):
            return await getattr(self._client, operation)(Bucket=self.name, **arguments)

    async def put(self, path: str, data: bytes) -> None:
        """Store an object in one request, in a bucket that is made if it is missing."""
        checksum = await off_loop(lambda: content_md5(data))
        try:
            await uninterrupted(self.call("put_object", Key=path, Body=data, ContentMD5=checksum))
        except MissingError:
            await self._create()
            await uninterrupted(self.call("put_object", Key=path, Body=data, ContentMD5=checksum))

    @contextlib.asynccontextmanager
    async def reading(self, path: str, **arguments: Any) -> AsyncIterator[Any]:
        body = (await self.call("get_object", Key=path, **arguments))["Body"]
        with _translated(self.name, "get_object"), contextlib.closing(body):
            yield body

    async def remove(self, path: str) -> None:
        with contextlib.suppress(MissingError):
            await self.call("delete_object", Key=path)

    async def objects(self, prefix: str) -> dict[str, int]:
        """The size of each object under `prefix`, by the rest of its name."""
        found = await self._listed("list_objects_v2", "Contents", Prefix=prefix)
        return {entry["Key"].removeprefix(prefix): entry["Size"] for entry in found}

    async def folders(self, prefix: str) -> set[str]:
        found = await self._listed(
            "list_objects_v2", "CommonPrefixes", Prefix=prefix, Delimiter="/"
        )
        return {entry["Prefix"].removeprefix(prefix).removesuffix("/") for entry in found}

    async def uploads(self, prefix: str) -> list[tuple[str, str]]:
        """The object's name and the id of each unfinished upload under `prefix`."""
        found = await self._listed("list_multipart_uploads", "Uploads", Prefix=prefix)
        return [(each["Key"], each["UploadId"]) for each in found if each["Key"].startswith(prefix)]

    async def abort(self, path: str, upload_id: str) -> None:
        with contextlib.suppress(MissingError):
            await self.call("abort_multipart_upload", Key=path, UploadId=upload_id)

    async def abort_uploads(self, prefix: str, *, whole_name: bool = False) -> None:
        for path, upload_id in await self.uploads(prefix):
            if path == prefix or not whole_name:
                await self.abort(path, upload_id)

    async def require(self, prefix: str) -> None:
        """Whichever service starts first makes a missing bucket, if it may."""
        try:
            await self.call("list_objects_v2", Prefix=prefix)
        except MissingError:
            try:
                await self._create()
            except BlockedError as error:
                message = f"There is no bucket {self.name}. Check s3_bucket. {error.message}"
                raise BlockedError("no_bucket", message) from error

    async def is_versioned(self) -> bool:
        with contextlib.suppress(ModelyardError):  # no service needs the right to ask
            return bool((await self.call("get_bucket_versioning")).get("Status") == "Enabled")
        return False

    async def _listed(self, operation: str, field: str, **arguments: Any) -> list[Any]:
        pages = self._client.get_paginator(operation).paginate(Bucket=self.name, **arguments)
        try:
            with _translated(self.name, operation):
                return [entry async for page in pages for entry in page.get(field, ())]
        except MissingError:
            return []

    async def _create(self) -> None:
        region = self._client.meta.region_name
        where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        usual = region in (None, "us-east-1", "aws-global", "auto")
        with (
            _translated(self.name, "create_bucket"),
            contextlib.suppress(self._client.exceptions.BucketAlreadyOwnedByYou),
        ):
            await self._client.create_bucket(Bucket=self.name, **({} if usual else where))


@contextlib.asynccontextmanager
async def open_bucket(
    name: str, endpoint: str | None, region: str | None, *, connections: int
) -> AsyncIterator[Bucket]:
    config = AioConfig(
        connect_timeout=10,
        read_timeout=60,
        retries={"mode": "standard", "total_max_attempts": 4},
        max_pool_connections=connections,
        # botocore would hash each body on the event loop, in ways that not every server knows.
        # Content-MD5, computed in a thread, protects the bodies instead.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False, "addressing_style": "path" if endpoint else "auto"},
    )
    async with contextlib.AsyncExitStack() as resources:
        with _translated(name, "list_objects_v2"):
            session = await off_loop(_session)
            opening = session.client("s3", endpoint_url=endpoint, region_name=region, config=config)
            client = await resources.enter_async_context(opening)
        yield Bucket(client, name)


def _session() -> Any:
    """A new one each time, so that it reads the credentials anew."""
    core = AioSession()
    core.register_component("data_loader", _descriptions())
    return aioboto3.Session(botocore_session=core)


@functools.cache
def _descriptions() -> Any:
    """S3's API in megabytes of JSON, which each new client would parse on the event loop."""
    loader = loaders.create_loader()
    loader.load_data("endpoints")
    for part in ("service-2", "endpoint-rule-set-1", "paginators-1"):
        loader.load_service_model("s3", part)
    return loader


def content_md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


@contextlib.contextmanager
def _translated(bucket: str, operation: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(bucket, operation, error.response) from error
    except _NO_KEYS as error:
        raise BlockedError(
            "store_no_credentials",
            f"There are no credentials for the bucket {bucket} ({error}). Set AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY, or give the service a role.",
        ) from error
    except (exceptions.BotoCoreError, aiohttp.ClientError, TimeoutError) as error:
        raise TemporaryError(
            "store_unreachable",
            f"The bucket {bucket} does not answer ({str(error) or type(error).__name__}). "
            "Check s3_endpoint and the network.",
        ) from error


def _refusal(bucket: str, operation: str, response: dict[str, Any]) -> ModelyardError:
    # No request id or object goes into a message, or each retry would be a new alert.
    code = response.get("Error", {}).get("Code", "")
    if code in _MISSING:
        return MissingError("store_missing", f"The bucket {bucket} answered {code}.")
    if code in _BAD_KEYS:
        message = f"The bucket {bucket} refuses the credentials ({code}). Renew them."
        return BlockedError("store_unauthorized", message)
    if code in (*_WRONG_PLACE, "BucketAlreadyExists"):
        message = f"The bucket {bucket} answered {code}. Check s3_bucket, s3_region, s3_endpoint."
        return BlockedError("store_unusable", message)
    if code in _FULL:
        return BlockedError("store_unusable", f"The bucket {bucket} is full. Make room in it.")
    if code == "RequestTimeTooSkewed":
        return BlockedError("store_unusable", "This machine's clock is far from S3's. Set it.")
    if response.get("ResponseMetadata", {}).get("HTTPStatusCode") == 403:
        right = f"s3:{_RIGHTS.get(operation, 'PutObject')}"
        cure = "Create the bucket." if operation == "create_bucket" else "Grant it."
        return BlockedError(
            "store_forbidden", f"The right {right} on the bucket {bucket} is missing. {cure}"
        )
    said = response.get("Error", {}).get("Message", "")
    return TemporaryError("store_failed", f"The bucket {bucket} answered {code}: {said}")
