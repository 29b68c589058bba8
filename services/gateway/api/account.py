"""Who the caller is, and signing in by a link."""

from datetime import datetime

from pydantic import BaseModel, Field

from modelyard.schemas.keys import Role
from modelyard.services.gateway.calls import Call


class Me(BaseModel):
    name: str
    role: Role
    live_models: int | None
    most_live_models: int | None


class TicketBody(BaseModel):
    ticket: str = Field(max_length=200)


class Session(BaseModel):
    key: str
    expires: datetime | None


async def me(call: Call) -> Me:
    """The key's name and role, and a developer's use of their quota."""
    key, catalog = call.key, call.gateway.catalog
    await catalog.mirror.catch_up_live()
    most = call.gateway.quota.limit(key)
    live = None if most is None else len(catalog.live(key.name))
    return Me(name=key.name, role=key.role, live_models=live, most_live_models=most)


async def sign_in(call: Call, body: TicketBody) -> Session:
    """Trade the ticket of a sign-in link, once, for an admin key that lasts a week."""
    key, secret = await call.gateway.keys.redeem(body.ticket)
    return Session(key=secret, expires=key.expires)
