"""The connection to NATS, which rides out the moments when the server is away."""

import asyncio
import contextlib
import math
import ssl
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from typing import Any, NoReturn, Self, TypeVar
from urllib.parse import urlsplit

import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from modelyard.bus.credentials import connection_options
from modelyard.errors import BlockedError, TemporaryError
from modelyard.settings import Settings
from modelyard.system.tasks import stop
from modelyard.system.threads import off_loop

T = TypeVar("T")

_SILENCE_SECONDS = 10
_PASSING = (
    TimeoutError,
    nats.errors.NoRespondersError,
    nats.errors.OutboundBufferLimitError,
    nats.js.errors.NoStreamResponseError,
    nats.js.errors.ServiceUnavailableError,
)
_OUT_OF_ROOM = (10002, 10023, 10047, 10049)
_STORE_FAILED = 10077
_telling_when_full = ContextVar("telling_when_full", default=False)


def ping_subject(service: str) -> str:
    """A service answers a request here once it is pulling its events."""
    return f"modelyard.ping.{service}"


class NoListenerError(TemporaryError):
    def __init__(self, subject: str) -> None:
        super().__init__("no_listener", f"Nothing listens on {subject}.")


class FullError(BlockedError):
    def __init__(self, address: str, cause: str) -> None:
        cure = "Make room on its disk, or raise its limits. Restart it if it then does not go on."
        if "maximum bytes" in cause:
            cure = "Raise that stream's bound, with `nats stream edit NAME --max-bytes SIZE`."
        super().__init__("bus_full", f"NATS at {address} cannot store {cause}. {cure}")


def is_out_of_room(error: nats.js.errors.APIError) -> bool:
    if error.err_code == _STORE_FAILED:  # which a server that is shutting down says too
        return any(word in str(error.description) for word in ("space", "quota", "maximum bytes"))
    return error.err_code in _OUT_OF_ROOM


@contextlib.contextmanager
def telling_when_full() -> Iterator[None]:
    """For work that someone waits for: a FullError is raised, and not waited out."""
    token = _telling_when_full.set(True)
    try:
        yield
    finally:
        _telling_when_full.reset(token)


@contextlib.contextmanager
def bus_failures(failure: str) -> Iterator[None]:
    """For work that cannot simply be repeated. `failure` opens the error's message."""
    try:
        yield
    except (nats.errors.Error, TimeoutError) as error:
        cause = getattr(error, "description", None) or str(error) or "no answer"
        message = f"{failure}: NATS failed ({cause}). Put that right, and start again."
        raise TemporaryError("bus_failed", message) from error


@contextlib.contextmanager
def staying_cancelled() -> Iterator[None]:
    """nats-py waits with `wait_for`, which in Python 3.11 loses a cancellation to an answer."""
    task = asyncio.current_task()
    assert task is not None
    before = task.cancelling()
    try:
        yield
    except Exception as error:
        if task.cancelling() > before:
            raise asyncio.CancelledError from error
        raise
    if task.cancelling() > before:
        raise asyncio.CancelledError


class Link:
    """One connection. A call gives up after `patience` seconds without an answer."""

    def __init__(self, servers: list[str], patience: float) -> None:
        self.nats = Client()
        self.jetstream = self.nats.jetstream(timeout=3)
        self.closed = asyncio.Event()
        self._patience = patience
        self._has_warned = False
        self._waiting_for_room: dict[object, str] = {}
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
        try:
            return await self._repeated(call)
        finally:
            if self._waiting_for_room.pop(call, None) and not self._waiting_for_room:
                _log().info("No write waits for room any more.")

    async def _repeated(self, call: Callable[[], Awaitable[T]]) -> T:
        began = time.monotonic()
        cause: Exception = nats.errors.ConnectionReconnectingError()
        while not self.nats.is_closed and time.monotonic() - began < self._patience:
            if self.nats.is_connected:
                try:
                    with staying_cancelled():
                        answer = await call()
                except _PASSING as error:
                    cause = error
                except FullError as error:
                    await self._wait_for_room(call, error)
                    continue
                else:
                    self._has_warned = False
                    return answer
            if self._patience == math.inf and time.monotonic() - began > _SILENCE_SECONDS:
                self._warn_once(cause)
            await asyncio.sleep(0.1)
        raise self._unreachable(cause) from cause

    async def _wait_for_room(self, call: object, error: FullError) -> None:
        if self._patience < math.inf or _telling_when_full.get():
            raise error
        if not self._waiting_for_room:
            _log().error("NATS cannot store.", reason=error.message)
        self._waiting_for_room[call] = error.message
        await asyncio.sleep(0.5)

    @property
    def full(self) -> str | None:
        """Why a write of this process waits for room, while one does."""
        return next(iter(self._waiting_for_room.values()), None)

    @property
    def server_version(self) -> tuple[int, int]:
        version = self.nats.connected_server_version
        return version.major, version.minor

    @property
    def reconnects(self) -> int:
        return self.nats.stats["reconnects"]

    @property
    def is_connected(self) -> bool:
        return self.nats.is_connected

    async def until_closed(self) -> NoReturn:
        await self.closed.wait()
        message = f"NATS has closed the connection for good: {self.nats.last_error}."
        raise TemporaryError("bus_closed", message)

    async def broadcast(self, subject: str, body: bytes) -> None:
        """To whoever listens now. It is not stored, and may be lost."""
        with contextlib.suppress(nats.errors.Error):
            await self.nats.publish(subject, body)

    async def listen(self, subject: str) -> AsyncGenerator[bytes]:
        subscription = await self.nats.subscribe(subject)
        try:
            async for message in subscription.messages:
                yield message.data
        finally:
            with contextlib.suppress(nats.errors.Error):
                await subscription.unsubscribe()

    async def request(self, subject: str, body: bytes = b"", *, seconds: float) -> bytes:
        """Raises TimeoutError if the answer is late, and else a TemporaryError."""
        try:
            with staying_cancelled():
                return (await self.nats.request(subject, body, seconds)).data
        except nats.errors.NoRespondersError as error:
            raise NoListenerError(subject) from error
        except TimeoutError:  # which is one of NATS's errors too
            raise
        except nats.errors.Error as error:
            raise self._unreachable(error) from error

    @contextlib.asynccontextmanager
    async def answering(
        self, subject: str, answer: Callable[[bytes], Awaitable[bytes]], *, group: str = ""
    ) -> AsyncIterator[None]:
        """Answer each request in a task of its own. The members of a `group` share them."""
        tasks: set[asyncio.Task[None]] = set()

        async def respond(message: Msg) -> None:
            with contextlib.suppress(nats.errors.Error):
                await message.respond(await answer(message.data))

        async def take(message: Msg) -> None:
            tasks.add(task := asyncio.create_task(respond(message)))
            task.add_done_callback(tasks.discard)

        subscription = await self.nats.subscribe(subject, queue=group, cb=take)
        try:
            yield
        finally:
            with contextlib.suppress(nats.errors.Error):
                await subscription.unsubscribe()
            await stop(tasks)

    async def close(self) -> None:
        with contextlib.suppress(OSError, nats.errors.Error):
            await self.nats.close()

    def _warn_once(self, cause: Exception) -> None:
        """A call that never gives up would otherwise never say why it waits."""
        if not self._has_warned:
            _log().warning("Waiting for NATS.", reason=self._unreachable(cause).message)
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
            "Check that it runs, with JetStream on. If its disk has been full, make room and "
            "restart it.",
        )


def _log() -> Any:
    import structlog  # which a client, whose calls do give up, need not load

    return structlog.get_logger()
