"""A folder that is sent through the gateway: files in pieces, each known by its SHA-256."""

import hashlib
import re
from functools import cached_property
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, model_validator

PIECE_BYTES = 4 * 2**20
MOST_FILES = 500
UPLOAD_PREFIX = "upload:"

_NAMED = re.compile(rf"{UPLOAD_PREFIX}[^/]+@[0-9a-f]{{32}}")
_FILE_NAME = re.compile(r"[^./\\][^/\\]*")
_LONGEST_NAME = 128


def upload_name(folder_name: str, upload_id: str) -> str:
    """What `model_repo` says for an upload. The id has the place of a revision."""
    return f"{UPLOAD_PREFIX}{folder_name}@{upload_id}"


def is_upload(model: str) -> bool:
    return model.startswith(UPLOAD_PREFIX)


def parse_upload(model: str) -> tuple[str, str]:
    """`upload:NAME`, and the id. Raises ValueError."""
    if not (_NAMED.fullmatch(model) and model.isprintable()):
        raise ValueError("should be upload:NAME@ID, with the id that POST /uploads gave")
    name, _, upload_id = model.rpartition("@")
    return name, upload_id


def piece_size(file_size: int, number: int) -> int:
    return min(PIECE_BYTES, file_size - number * PIECE_BYTES)


def piece_count(file_size: int) -> int:
    return -(-file_size // PIECE_BYTES)


def hash_piece(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _plain(name: str) -> str:
    if not (_FILE_NAME.fullmatch(name) and name.isprintable()):
        raise ValueError("must be a file's name, with no folder and no dot in front")
    if len(name.encode()) > _LONGEST_NAME:
        raise ValueError(f"must have at most {_LONGEST_NAME} bytes")
    return name


class OfferedFile(BaseModel, frozen=True, extra="forbid"):
    size: int = Field(ge=0)
    pieces: list[Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]] = Field(
        description=f"The SHA-256 of each {PIECE_BYTES:,} bytes, and of the rest."
    )

    @cached_property
    def content_id(self) -> str:
        return hash_piece(f"{self.size} {''.join(self.pieces)}".encode())

    @model_validator(mode="after")
    def _has_every_piece(self) -> Self:
        if len(self.pieces) != piece_count(self.size):
            raise ValueError(f"must list {piece_count(self.size)} pieces, for its size")
        return self


class Offer(BaseModel, frozen=True, extra="forbid"):
    files: dict[Annotated[str, AfterValidator(_plain)], OfferedFile] = Field(
        min_length=1, max_length=MOST_FILES
    )


class Missing(BaseModel, frozen=True):
    upload_id: str
    missing: dict[str, list[int]] = Field(description="The pieces that are still to be sent.")
