"""Knows each caller by their key, and keeps them within their limits."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from modelyard.errors import BusyError, PermanentError
from modelyard.schemas.keys import Key
from modelyard.services.gateway.bearer import secret_in
from modelyard.settings import Settings
from modelyard.state.keys import KEY_PREFIX, OPERATOR, Keys, digest


@dataclass
class _Use:
    """What one key has going on this replica."""

    allowance: float
    counted_at: float = field(default_factory=time.monotonic)
    handlers: set[asyncio.Task[Any]] = field(default_factory=set)


class Callers:
    def __init__(self, keys: Keys, settings: Settings) -> None:
        self.mirror = keys.mirror(self._note)
        self._per_minute = settings.requests_per_minute
        self._most_open = settings.open_requests_per_key
        self._keys: dict[str, Key] = {}
        self._uses: dict[str, _Use] = {}
        if settings.admin_key is not None:
            first = Key(key_id="settings", name=OPERATOR, role="admin")
            self._keys[digest(settings.admin_key.get_secret_value())] = first

    async def identify(self, headers: Mapping[str, str]) -> Key:
        """Waits on the bus only for a key that may have been made this very moment."""
        if not (secret := secret_in(headers)):
            raise PermanentError(
                "unauthorized", "This needs a key. Send it as `Authorization: Bearer KEY`."
            )
        hashed = digest(secret)
        if hashed not in self._keys and secret.startswith(KEY_PREFIX):
            await self.mirror.catch_up()
        key = self._keys.get(hashed)
        if key and key.stands_for and key.state == "valid":  # a session acts as its key
            key = self._keys.get(key.stands_for)
        if key is None or key.state != "valid":
            raise PermanentError(
                "unauthorized",
                f"This key is {key.state if key else 'not known'}. "
                "The operator makes a new one with `modelyard keys create`.",
            )
        return key

    @contextlib.contextmanager
    def serving(self, key: Key) -> Iterator[None]:
        """Count the running request against its key. A revocation cancels it."""
        use = self._uses.setdefault(key.key_id, _Use(self._per_minute))
        if key.role != "admin":
            self._spend(use)
        handler = asyncio.current_task()
        assert handler is not None
        use.handlers.add(handler)
        try:
            yield
        finally:
            use.handlers.discard(handler)

    def _spend(self, use: _Use) -> None:
        moment = time.monotonic()
        earned = (moment - use.counted_at) * self._per_minute / 60
        use.allowance, use.counted_at = min(self._per_minute, use.allowance + earned), moment
        if use.allowance < 1:
            raise BusyError(
                "rate_limited", f"A key may send {self._per_minute:,} requests a minute. Slow down."
            )
        if len(use.handlers) >= self._most_open:
            raise BusyError(
                "rate_limited",
                f"A key may have {self._most_open:,} requests open at once. Let some finish.",
            )
        use.allowance -= 1

    def _note(self, hashed: str, key: Key | None) -> None:
        before = self._keys.pop(hashed, None)
        if key is not None:
            self._keys[hashed] = key
        if before and (key is None or key.revoked) and (use := self._uses.pop(before.key_id, None)):
            for handler in use.handlers:
                handler.cancel()
