"""Connections to inference services, whose pods can vanish without a word."""

import asyncio
import socket
import time
from collections.abc import Mapping
from http import HTTPStatus

import aiohttp

IDLE_SECONDS = 3
"""vLLM closes a connection after 5 idle seconds, and a request sent just then would be lost."""

# A peer that acknowledges nothing for 6 s is gone. That of a slow model does, in its kernel.
_DEAD_PEER = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_USER_TIMEOUT": 6000}
_CONNECT_SECONDS, _ONLY_CONNECT_SECONDS = 1.5, 10.0
# A Service picks a replica at random, and goes on picking a dead one for a while.
_MOST_TRIES, _TRYING_SECONDS, _PAUSE_SECONDS = 12, 10.0, 0.05


def open_session(
    headers: Mapping[str, str] | None = None, *, pooled: bool = True
) -> aiohttp.ClientSession:
    """With no limit on connections, a stuck model cannot use them all up.

    A Service balances connections, so a `pooled` one stays with its pod, even while that drains.
    """
    connector = aiohttp.TCPConnector(
        limit=0,
        force_close=not pooled,
        keepalive_timeout=IDLE_SECONDS if pooled else None,
        socket_factory=_watchful_socket,
    )
    return aiohttp.ClientSession(connector=connector, headers=headers)


def never_connected(error: BaseException | None) -> bool:
    return isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)


class Tries:
    """Decides whether one request is sent again, which may bring it to another replica.

    The caller asks only as long as none of the answer has been passed on.
    """

    def __init__(self, *, several: bool = True) -> None:
        self.connect_seconds = _CONNECT_SECONDS if several else _ONLY_CONNECT_SECONDS
        self._left = _MOST_TRIES - 1 if several else 0
        self._until: float | None = None
        self._was_dropped = False

    async def again(self, failure: BaseException | int | None) -> bool:
        """After an error of the connection, or an answer with this status."""
        untouched = failure == HTTPStatus.SERVICE_UNAVAILABLE or (
            not isinstance(failure, int) and never_connected(failure)
        )
        # Only once, as it may be this very request that ends its servers.
        dropped = not untouched and not self._was_dropped and _is_a_drop(failure)
        if not (untouched or dropped) or not self._left:
            return False
        self._until = self._until or time.monotonic() + _TRYING_SECONDS
        self._left, self._was_dropped = self._left - 1, self._was_dropped or dropped
        await asyncio.sleep(_PAUSE_SECONDS)
        return dropped or time.monotonic() < self._until


def _is_a_drop(failure: BaseException | int | None) -> bool:
    broken = isinstance(failure, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
    return failure == HTTPStatus.BAD_GATEWAY or (broken and not isinstance(failure, TimeoutError))


def _watchful_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    watchful = socket.socket(*address[:3])
    watchful.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _DEAD_PEER.items():
        if hasattr(socket, option):  # Linux has all
            watchful.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return watchful
