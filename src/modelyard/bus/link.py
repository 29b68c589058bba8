"""The connection to NATS, which rides out the moments when the server is away."""

import asyncio
import contextlib
import math
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self, TypeVar
from urllib.parse import urlsplit

import nats.errors
import nats.js.errors
from nats.aio.client import Client

from modelyard.bus.credentials import connection_options
from modelyard.errors import BlockedError, TemporaryError
from modelyard.settings import Settings
from modelyard.threads import off_loop

T = TypeVar("T")

_SILENCE_SECONDS = 10
_PASSING = (
    TimeoutError,
    nats.errors.NoRespondersError,
    nats.errors.OutboundBufferLimitError,
    nats.js.errors.NoStreamResponseError,
    nats.js.errors.ServiceUnavailableError,
)


def ping_subject(service: str) -> str:
    """A service answers a request here once it is pulling its events."""
    return f"modelyard.ping.{service}"


class Link:
    """One connection. A call gives up after `patience` seconds without an answer."""

    def __init__(self, servers: list[str], patience: float) -> None:
        self.nats = Client()
        self.jetstream = self.nats.jetstream(timeout=3)
        self.closed = asyncio.Event()
        self._patience = patience
        self._has_warned = False
        self.address = ", ".join(urlsplit(url).netloc.rpartition("@")[2] for url in servers)

    @classmethod
    async def connect(
        cls, settings: Settings, url: str, *, name: str, patience: float = math.inf
    ) -> Self:
        """Connect or fail at once. From then on the link reconnects without end."""
        parts = (part.strip() for part in url.split(","))
        servers = [part if "://" in part else f"nats://{part}" for part in parts if part]
        options = await off_loop(lambda: connection_options(settings))
        link = cls(servers, patience)
        errors: deque[Exception] = deque(maxlen=16)

        async def remember(error: Exception) -> None:
            errors.append(error)

        async def note_closed() -> None:
            link.closed.set()

        try:
            await link.nats.connect(
                servers,
                name=name,
                error_cb=remember,
                closed_cb=note_closed,
                max_reconnect_attempts=1,
                reconnect_time_wait=0.2,  # type: ignore[arg-type]
                ping_interval=5,
                **options,
            )
        except (OSError, nats.errors.Error) as error:
            raise link._why_not_connected([*errors, error]) from error
        # Set only now, because with no bound the first connect would block for ever too.
        link.nats.options["max_reconnect_attempts"] = -1
        return link

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat `call`, which must be safe to repeat, while NATS does not answer."""
        began = time.monotonic()
        cause: Exception = nats.errors.ConnectionReconnectingError()
        while not self.nats.is_closed and time.monotonic() - began < self._patience:
            if self.nats.is_connected:
                try:
                    answer = await call()
                except _PASSING as error:
                    cause = error
                else:
                    self._has_warned = False
                    return answer
            if self._patience == math.inf and time.monotonic() - began > _SILENCE_SECONDS:
                self._warn_once(cause)
            await asyncio.sleep(0.1)
        raise self._unreachable(cause) from cause

    async def close(self) -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            await self.nats.close()

    def _warn_once(self, cause: Exception) -> None:
        """A call that never gives up would otherwise never say why it waits."""
        import structlog  # which a client, whose calls do give up, need not load

        if not self._has_warned:
            reason = self._unreachable(cause).message
            structlog.get_logger().warning("Waiting for NATS.", reason=reason)
        self._has_warned = True

    def _why_not_connected(self, errors: list[Exception]) -> BlockedError | TemporaryError:
        for error in errors:
            if "authorization" in str(error).lower():
                return BlockedError(
                    "bus_refused",
                    f"NATS at {self.address} refused the credentials. Check nats_url, and "
                    "nats_token, nats_user with nats_password, or nats_credentials.",
                )
            if isinstance(error, ssl.SSLError | nats.errors.SecureConnWantedError):
                return BlockedError(
                    "bus_refused",
                    f"TLS with NATS at {self.address} failed ({error}). Check nats_ca and "
                    "nats_certificate, and that the server's certificate names this host.",
                )
        return self._unreachable(errors[0])

    def _unreachable(self, cause: Exception) -> TemporaryError:
        return TemporaryError(
            "bus_unreachable",
            f"NATS at {self.address} does not answer ({str(cause) or type(cause).__name__}). "
            "Check that it runs, with JetStream on.",
        )
