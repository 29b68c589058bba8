"""Receiving a folder, a piece at a time. Any replica takes any piece."""

import asyncio

from aiohttp import web
from pydantic import BaseModel

from modelyard.errors import PermanentError
from modelyard.schemas.submission import Submission
from modelyard.schemas.upload import Missing, Offer, piece_count, piece_size
from modelyard.services.gateway.calls import Call
from modelyard.state.uploads import Upload, gone, shelf_of_owner, shelf_of_upload
from modelyard.stores.pieces import Pieces

_PIECE_SECONDS = 600


class Stored(BaseModel):
    bytes: int


async def offer(call: Call, body: Offer) -> Missing:
    """Begin an upload, or go on with it. Once whole, submit it as `upload:NAME@ID`."""
    gateway, key = call.gateway, call.key
    weights = sum(
        f.size for name, f in body.files.items() if name.endswith((".safetensors", ".bin"))
    )
    if (most := gateway.settings.max_model_bytes) is not None and weights > most:
        raise PermanentError(
            "too_large",
            f"This folder has {weights:,} bytes of weights, over the operator's size limit of "
            f"{most:,}. Submit a smaller model, or ask for a higher limit.",
        )
    await gateway.quota.require_room(key)
    quota = None if key.role == "admin" else gateway.settings.upload_bytes_per_developer
    upload_id, upload = await gateway.state.uploads.begin(key, body, quota)
    missing = {}
    for name, file in upload.files.items():
        pieces = Pieces(gateway.store, file.key, file.size)
        await pieces.announce(body.files[name])
        missing[name] = await pieces.missing()
    return Missing(upload_id=upload_id, missing={name: n for name, n in missing.items() if n})


async def piece(call: Call) -> Stored:
    """Store one piece of a file. The body is its bytes, which must have the offered hash."""
    request, gateway = call.request, call.gateway
    upload_id, name, given = (request.match_info[part] for part in ("upload_id", "file", "piece"))
    upload = await _own(call, upload_id, "this upload")
    file = upload.files.get(name)
    number = int(given) if given.isdecimal() and len(given) < 10 else -1
    if file is None or not 0 <= number < piece_count(file.size):
        raise PermanentError("not_found", "The upload has no such file, or no such piece of it.")
    size = piece_size(file.size, number)
    if request.content_length != size:
        raise PermanentError("bad_request", f"This piece needs a Content-Length of {size}.")
    try:
        async with asyncio.timeout(_PIECE_SECONDS):
            data = await request.content.readexactly(size)
    except (asyncio.IncompleteReadError, web.RequestPayloadError) as error:
        raise PermanentError("bad_request", "Bad body: send the bytes as they are.") from error
    pieces = Pieces(gateway.store, file.key, file.size)
    hashes = await pieces.hashes()
    if hashes is None:
        raise gone("this upload")
    is_right = await pieces.write(number, data, hashes[number])
    if not is_right:
        raise PermanentError(
            "wrong_hash",
            f"Piece {number} of {name} does not have the hash that was offered. The file has "
            "changed meanwhile, or was damaged on its way. Submit it again once it is saved.",
        )
    await gateway.state.uploads.touch(upload_id, upload)
    return Stored(bytes=size)


async def require_whole(call: Call, submission: Submission) -> None:
    """Refuse the submission of an upload that is another's, gone or unfinished."""
    if submission.upload_id is None:
        return
    upload = await _own(call, submission.upload_id, submission.source[0])
    for name, file in upload.files.items():
        missing = await Pieces(call.gateway.store, file.key, file.size).missing()
        if missing:
            raise PermanentError(
                "upload_incomplete",
                f"{name} lacks {len(missing):,} of its pieces. Submit the folder again, which "
                "sends only those.",
            )


async def _own(call: Call, upload_id: str, name: str) -> Upload:
    if call.key.role != "admin" and shelf_of_upload(upload_id) != shelf_of_owner(call.key):
        raise PermanentError("forbidden", "That upload is not yours. Submit the folder itself.")
    if upload := await call.gateway.state.uploads.get(upload_id):
        return upload
    raise gone(name)
