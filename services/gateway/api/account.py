"""Who the caller is, what they have cost, and signing in and out."""

import contextlib
from datetime import datetime, timedelta

from pydantic import BaseModel, Field

from modelyard.errors import BlockedError
from modelyard.schemas.keys import Role
from modelyard.services.gateway.bearer import secret_in
from modelyard.services.gateway.calls import Call
from modelyard.services.gateway.listings import Cost
from modelyard.state.uploads import shelf_of_owner


class Me(BaseModel):
    name: str
    role: Role
    live_models: int | None
    most_live_models: int | None
    upload_bytes_left: int | None = Field(
        None, description="A developer's quota, less the uploads that submissions use."
    )
    device_seconds: float | None = Field(
        description="A developer's, or for an admin everyone's. Null for a voter, and while a "
        "gateway that has just started reads the records: /costs waits for that."
    )
    keeps_text: bool = Field(
        description="Whether the text that is voted on or given a thumb is kept to train on. "
        "If so, tell people before they write."
    )
    calibrates: bool = Field(description="Whether a submission that does not say is calibrated.")


class Costs(BaseModel):
    developers: list[Cost]


class TicketBody(BaseModel):
    ticket: str = Field(max_length=200)


class SignedOut(BaseModel):
    pass


class Session(BaseModel):
    key: str
    expires: datetime | None


async def me(call: Call) -> Me:
    """The key's name and role, a developer's use of their quota, and device-seconds."""
    key, catalog = call.key, call.gateway.catalog
    await catalog.mirror.catch_up_live()
    most = call.gateway.quota.limit(key)
    live = None if most is None else len(catalog.live(key.name))
    spent = None
    if key.role != "voter" and catalog.mirror.has_the_past.is_set():
        with contextlib.suppress(BlockedError):  # signing in must outlast a full disk
            found = await catalog.listings.costs(call.developer)
            spent = round(sum(cost.device_seconds for cost in found), 3)
    return Me(
        name=key.name,
        role=key.role,
        live_models=live,
        most_live_models=most,
        upload_bytes_left=await _upload_bytes_left(call),
        device_seconds=spent,
        keeps_text=call.gateway.settings.keep_battle_text,
        calibrates=call.gateway.settings.calibrate,
    )


async def costs(call: Call) -> Costs:
    """Device-seconds by developer, the highest first. A developer gets only their own."""
    catalog = call.gateway.catalog
    await catalog.mirror.catch_up()
    return Costs(developers=await catalog.listings.costs(call.developer))


async def sign_in(call: Call, body: TicketBody) -> Session:
    """Trade the ticket of a sign-in link, once, for an admin key that lasts a week."""
    key, secret = await call.gateway.keys.redeem(body.ticket)
    return Session(key=secret, expires=key.expires)


async def begin_session(call: Call) -> Session:
    """Trade a key for a browser's session, which acts as that key and can be ended by itself."""
    key, secret = await call.gateway.keys.begin_session(call.key, secret_in(call.request.headers))
    return Session(key=secret, expires=key.expires)


async def sign_out(call: Call) -> SignedOut:
    """End the session whose key this is. Any other key stays valid."""
    await call.gateway.keys.end_session(secret_in(call.request.headers))
    return SignedOut()


async def _upload_bytes_left(call: Call) -> int | None:
    if call.key.role != "developer":
        return None
    shelf = await call.gateway.state.uploads.shelf(shelf_of_owner(call.key))
    used = sum(file.size for file in shelf.without_unused(timedelta()).files.values())
    return max(0, call.gateway.settings.upload_bytes_per_developer - used)
