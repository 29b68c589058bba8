"""One request to an OpenAI-compatible server, and what its answer means."""

import json
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import SplitResult, urlsplit

import aiohttp

from modelyard.errors import PermanentError

_MOST_BYTES = 4 * 2**20
_LONGEST_QUOTE = 300
_PIECE_OF_KEY = 8
_TOO_LONG = re.compile(r"context|too long|too many tokens|input.{0,30}tokens", re.IGNORECASE)


class PassingError(Exception):
    """What the next try may not meet. `kind` is the trouble that it counts as."""

    def __init__(self, kind: str, what: str, wait: float | None = None) -> None:
        super().__init__(what)
        self.kind, self.wait = kind, wait


@dataclass(frozen=True)
class Answered:
    status: int
    body: Any
    """None unless it is JSON."""
    complaint: str
    """What the body says is wrong, without the key."""

    @property
    def text(self) -> str | None:
        """None unless it is a chat completion."""
        try:
            said = self.body["choices"][0]["message"].get("content") or ""
            return said if isinstance(said, str) else "".join(it.get("text", "") for it in said)
        except (LookupError, TypeError, AttributeError):
            return None

    @property
    def is_cut(self) -> bool:
        """A whole JSON object is not, though a model may pad it up to its limit."""
        if self.text is None or self.text.rstrip().endswith("}"):
            return False
        return bool(self.body["choices"][0].get("finish_reason") == "length")

    @property
    def is_too_long(self) -> bool:
        is_too_large = self.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE
        return is_too_large or bool(_TOO_LONG.search(self.complaint))


class JudgeServer:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, key: str | None, timeout: float
    ) -> None:
        self._session, self._key, self._timeout = session, (key or "").strip(), timeout
        if not (self._key.isascii() and self._key.isprintable()):
            raise bad_judge(
                "JUDGE_API_KEY has a character that no key has. Set it to the key alone."
            )
        self._url = _parsed(url)
        self.host = self._url.netloc
        path = self._url.path.rstrip("/")
        root = path.removesuffix("/chat/completions").removesuffix("/models")
        is_exact = path.endswith("/chat/completions") or re.search(r"/v\d", root)
        self.roots = [root] if is_exact else [f"{root}/v1", root]
        """Where its routes may be, the likeliest first."""

    def address(self, path: str) -> str:
        return self._url._replace(path=path, fragment="").geturl()

    async def send(self, path: str, body: Mapping[str, Any] | None = None) -> Answered:
        """Raises PassingError or PermanentError for all that does not depend on the request."""
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self.address(path),
                json=body,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=aiohttp.ClientTimeout(total=self._timeout),
                allow_redirects=False,
            ) as response:
                parsed = await _json_of(response)
        # No cause is kept, because aiohttp's errors carry the request's headers.
        except TimeoutError:
            raise PassingError("timeouts", f"no answer in {self._timeout:g} s") from None
        except aiohttp.ClientSSLError:
            raise bad_judge(
                f"The judge at {self.host} has no TLS certificate that this machine trusts. Check "
                "whether its URL should start with http://, or set SSL_CERT_FILE."
            ) from None
        except aiohttp.ClientError as error:
            raise PassingError("errors", f"no connection ({type(error).__name__})") from None
        answered = Answered(response.status, parsed, self.without_key(_complaint(parsed)))
        self._check(answered, response.headers)
        return answered

    def without_key(self, text: str) -> str:
        """Servers quote a key that they refuse, whole or in part."""
        starts = range(max(1, len(self._key) - _PIECE_OF_KEY + 1)) if self._key else ()
        pieces = [self._key[start : start + _PIECE_OF_KEY] for start in starts]
        words = text[: 8 * _LONGEST_QUOTE].split()
        shown = ("[key]" if any(piece in word for piece in pieces) else word for word in words)
        return "".join(filter(str.isprintable, " ".join(shown)))[:_LONGEST_QUOTE]

    def _check(self, answered: Answered, headers: Mapping[str, str]) -> None:
        status, judge = answered.status, f"The judge at {self.host}"
        if status == HTTPStatus.UNAUTHORIZED:
            if self._key:
                raise bad_judge(f"{judge} refuses the key (401). Check JUDGE_API_KEY.")
            raise bad_judge(f"{judge} wants a key (401). Set the variable JUDGE_API_KEY.")
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            raise bad_judge(
                f"{judge} redirects ({status}), which is not followed. Give its final URL."
            )
        if status == HTTPStatus.PAYMENT_REQUIRED or "insufficient_quota" in answered.complaint:
            raise bad_judge(f"{judge} says that the key has no credit left ({status}). Add some.")
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            raise PassingError("rate_limited", "too many requests (429)", _retry_after(headers))
        if status == HTTPStatus.REQUEST_TIMEOUT or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            what = f"the status {status} {answered.complaint}".strip()
            raise PassingError("errors", what, _retry_after(headers))


def bad_judge(message: str) -> PermanentError:
    return PermanentError("bad_judge", message)


def _parsed(text: str) -> SplitResult:
    try:
        url = urlsplit(text)
        is_valid = bool((url.hostname or "").encode("idna")) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise bad_judge("The judge's URL is not valid. It should be like http://localhost:8000/v1.")
    return url


async def _json_of(response: aiohttp.ClientResponse) -> Any:
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > _MOST_BYTES:
            return None
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        return None


def _complaint(body: Any) -> str:
    error = body.get("error") or body.get("detail") or body if isinstance(body, dict) else ""
    if isinstance(error, dict):
        return " ".join(str(error[key]) for key in ("code", "param", "message") if error.get(key))
    return str(error)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    text = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return float(text)
    try:
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
