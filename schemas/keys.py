"""Who may call the gateway, and as what."""

from datetime import datetime
from operator import not_
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, StringConstraints

from modelyard.schemas.stages import now

Role = Literal["admin", "developer", "voter"]


class Key(BaseModel, frozen=True):
    """All that is stored about a key. The key itself is not."""

    format_version: Literal[1] = 1
    key_id: str
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
    """A developer's is their `developer_uid`. Keys of one name are one person's."""
    role: Role
    live_models: NonNegativeInt | None = None
    """A developer's quota, where it is not the setting's."""
    created: datetime = Field(default_factory=now)
    expires: datetime | None = None
    revoked: datetime | None = None
    stands_for: str | None = Field(default=None, exclude_if=not_)
    """For a browser's session: the digest of the key that was pasted, as which it acts."""

    @property
    def state(self) -> Literal["valid", "revoked", "expired"]:
        if self.revoked is not None:
            return "revoked"
        return "expired" if self.expires is not None and self.expires <= now() else "valid"
