"""Handing a submission's artifacts to its owner, a file at a time."""

import contextlib

from aiohttp import web
from pydantic import BaseModel, Field

from modelyard.errors import PermanentError
from modelyard.schemas.artifact import Manifest
from modelyard.schemas.events import Artifact
from modelyard.schemas.record import Record
from modelyard.schemas.source import is_folder
from modelyard.services.gateway.artifact_files import StoredArtifacts
from modelyard.services.gateway.calls import Call

TYPES = ("application/octet-stream",)


class Start(BaseModel, extra="forbid"):
    offset: int = Field(0, ge=0, description="The first byte to send, to go on after a cut.")


async def manifest(call: Call) -> Manifest:
    """The files and hashes of the submission's artifact, or of its attached adapter's base."""
    found = await _stored(call).manifest(call.record, _artifact(call))
    # An artifact is shared, and these are of whoever submitted its weights first.
    base = found.base_model if call.key.role == "admin" else _own_base(call.record, found)
    return found.model_copy(update={"notes": [], "base_model": base})


async def file(call: Call, query: Start) -> web.StreamResponse:
    """The bytes of one file that the manifest lists."""
    name, artifact = call.request.match_info["file"], _artifact(call)
    if (stored := (await manifest(call)).files.get(name)) is None:
        raise PermanentError("not_found", "The artifact has no such file. Its manifest lists them.")
    if query.offset > stored.bytes:
        raise PermanentError("bad_request", f"Bad query: {name} has only {stored.bytes:,} bytes.")
    response = web.StreamResponse(headers={"Content-Type": TYPES[0]})
    response.content_length = stored.bytes - query.offset
    await response.prepare(call.request)
    if response.content_length:
        chunks = _stored(call).read(call.record, artifact, name, query.offset)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await response.write(chunk)
    return response


def _stored(call: Call) -> StoredArtifacts:
    return StoredArtifacts(call.gateway.store, call.gateway.state.records)


def _artifact(call: Call) -> Artifact:
    record, digest = call.record, call.request.match_info["digest"]
    if record.artifact is None or not record.holds(digest):
        raise PermanentError(
            "not_found", f"{record.submission_id} has no such artifact. Its record names its own."
        )
    return record.artifact if record.artifact.digest == digest else record.weights


def _own_base(record: Record, found: Manifest) -> str | None:
    """The name that the submitter gave it. Another may have had the same weights in private."""
    if found.base_model is None or record.artifact is None or record.adapter is None:
        return None
    is_first = not record.artifact.reused and not is_folder(found.base_model)
    return record.adapter.base_model or (found.base_model if is_first else None)
