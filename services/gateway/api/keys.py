"""Making, listing and revoking keys."""

import asyncio

from pydantic import BaseModel, Field, NonNegativeInt, RootModel

from modelyard.schemas.keys import Key, Role
from modelyard.services.gateway.calls import Call


class NewKey(BaseModel, extra="forbid"):
    name: str
    role: Role = "developer"
    live_models: NonNegativeInt | None = None


class MadeKey(BaseModel):
    key: Key
    secret: str


class KeyList(RootModel[list[Key]]):
    """The oldest first."""


class Revocation(BaseModel, extra="forbid"):
    which: str = Field(max_length=200, description="An id, a secret, or a name for all its keys.")


class LinkBody(BaseModel, extra="forbid"):
    gateway_url: str = Field(max_length=2000)


class SignInLink(BaseModel):
    sign_in_url: str


async def create(call: Call, body: NewKey) -> MadeKey:
    """Make a key. Its secret can never be read again."""
    key, secret = await call.gateway.keys.create(body.name, body.role, live_models=body.live_models)
    return MadeKey(key=key, secret=secret)


async def every(call: Call) -> KeyList:
    """Every stored key, without its secret."""
    return KeyList(await call.gateway.keys.list())


async def revoke(call: Call, body: Revocation) -> KeyList:
    """Revoke keys at once, and end their open requests."""
    # Shielded, since the caller's own key may be the first of several.
    return KeyList(await asyncio.shield(call.gateway.keys.revoke(body.which)))


async def link(call: Call, body: LinkBody) -> SignInLink:
    """A link that signs one browser in to the console, as an admin."""
    return SignInLink(sign_in_url=await call.gateway.keys.sign_in_link(body.gateway_url))
