"""The gateway's keys and sign-in tickets, each stored only as a hash."""

import hashlib
import secrets
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from modelyard.bus.layout import open_table
from modelyard.bus.link import Link
from modelyard.bus.mirror import Mirror
from modelyard.bus.tables import Table
from modelyard.errors import PermanentError
from modelyard.schemas.keys import Key, Role
from modelyard.schemas.mistakes import did_you_mean, explain
from modelyard.schemas.stages import now

KEY_PREFIX = "myk_"
OPERATOR = "operator"
"""The name of the first admin key, and of those that tickets give."""

_TICKET_SECONDS = 86_400
_SESSION = timedelta(days=7)
_PASTED_SESSION = timedelta(days=90)
_SESSIONS_OF_A_KEY = 100


def new_secret() -> str:
    return KEY_PREFIX + secrets.token_hex(24)


def digest(secret: str) -> str:
    """A fast hash will do, since no list of guesses comes near 192 random bits."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


class Ticket(BaseModel, frozen=True):
    format_version: Literal[1] = 1
    used_by: str | None = None


class Keys:
    def __init__(self, link: Link, keys: Table[Key], tickets: Table[Ticket]) -> None:
        self._link = link
        self._keys = keys
        self._tickets = tickets

    @classmethod
    async def open(cls, link: Link) -> Self:
        tickets = await open_table(link, "tickets", Ticket, ttl=_TICKET_SECONDS)
        return cls(link, await open_table(link, "keys", Key), tickets)

    def mirror(self, note: Callable[[str, Key | None], object]) -> Mirror[Key]:
        """Of every key, by its digest."""
        return Mirror(self._link, "keys", Key, note)

    async def create(
        self,
        name: str,
        role: Role,
        *,
        live_models: int | None = None,
        expires: datetime | None = None,
    ) -> tuple[Key, str]:
        """A new key and its secret, which can never be read again."""
        secret, key_id = new_secret(), secrets.token_hex(6)
        try:
            key = Key(key_id=key_id, name=name, role=role, live_models=live_models, expires=expires)
        except ValidationError as error:
            raise PermanentError("bad_key", f"Bad key: {explain(error, Key)}") from error
        return await self._keys.create(digest(secret), key), secret

    async def revoke(self, which: str) -> list[Key]:
        """Revoke the key with this id or secret, or else every key of this name."""
        keys = await self._by_digest()
        chosen = {d: key for d, key in keys.items() if key.key_id == which or d == digest(which)}
        chosen = chosen or {d: key for d, key in keys.items() if key.name == which}
        if not chosen:
            shown = "that secret" if which.startswith(KEY_PREFIX) else f"the id or name {which}"
            hint = did_you_mean(which, (key.name for key in keys.values()))
            raise PermanentError("not_found", f"No stored key has {shown}.{hint}")

        def revoked(key: Key | None) -> Key:
            assert key is not None, "only sessions are deleted"
            return key.model_copy(update={"revoked": key.revoked or now()})

        return [await self._keys.change(hashed, revoked) for hashed in chosen]

    async def list(self) -> list[Key]:
        """Every stored key, the oldest first. Sessions that stand for one are left out."""
        return sorted((await self._by_digest()).values(), key=lambda key: key.created)

    async def sign_in_link(self, gateway_url: str) -> str:
        """A link that signs one browser in as an admin. Once used, it is worth nothing."""
        ticket = secrets.token_hex(16)
        await self._tickets.create(digest(ticket), Ticket())
        return f"{gateway_url.rstrip('/')}/#/sign-in/{ticket}"

    async def redeem(self, ticket: str) -> tuple[Key, str]:
        """Trade a link's ticket for an admin key that expires."""
        mine = Ticket(used_by=secrets.token_hex(8))

        def used(current: Ticket | None) -> Ticket:
            if current is None or current.used_by is not None:
                raise PermanentError(
                    "bad_ticket",
                    "This link has been used or has expired. `modelyard keys link` prints another.",
                )
            return mine

        await self._tickets.change(digest(ticket), used)
        return await self.create(OPERATOR, "admin", expires=now() + _SESSION)

    async def begin_session(self, key: Key, secret: str) -> tuple[Key, str]:
        """A key for a browser to keep in place of `secret`, so that signing out can end it."""
        pasted = digest(secret)
        if (given := await self._keys.get(pasted)) and given.stands_for:
            return given, secret
        earlier = [d async for d, each in self._keys.entries() if each.stands_for == pasted]
        for oldest in earlier[: 1 - _SESSIONS_OF_A_KEY]:
            await self._keys.delete(oldest)
        expires = min(filter(None, (key.expires, now() + _PASTED_SESSION)))
        own = {"key_id": secrets.token_hex(6), "expires": expires, "stands_for": pasted}
        secret = new_secret()
        return await self._keys.create(digest(secret), key.model_copy(update=own)), secret

    async def end_session(self, secret: str) -> None:
        """A key that neither a link nor `begin_session` gave stays, for it is used elsewhere."""
        key = await self._keys.get(digest(secret))
        if key and key.stands_for:
            await self._keys.delete(digest(secret))
        elif key and key.name == OPERATOR and key.expires:
            await self.revoke(secret)

    async def _by_digest(self) -> dict[str, Key]:
        return {hashed: key async for hashed, key in self._keys.entries() if not key.stands_for}
