"""Settings that send the command line and the client through a gateway."""

from typing import Any
from urllib.parse import urlsplit

from pydantic import SecretStr, field_validator

from modelyard.settings.sections import Section


class RemoteSettings(Section):
    url: str | None = None
    """A gateway for commands and `Client` to go through. It wins over a `nats_url` beside it."""
    key: SecretStr | None = None
    """The key for that gateway. Unset, it is the one that `modelyard login` saved for that URL."""

    @field_validator("url")
    @classmethod
    def _is_an_address(cls, url: str | None) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("must start with https:// or http:// and name a host")
        if "@" in parts.netloc or parts.query:
            raise ValueError("must hold no user, password or query. The key is given apart")
        return f"{parts.scheme}://{parts.netloc.lower()}{parts.path.rstrip('/')}"

    @field_validator("key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        text = key.get_secret_value().strip() if key is not None else ""
        if not all("!" <= character <= "~" for character in text):
            raise ValueError("must be ASCII characters, without spaces")
        return SecretStr(text) if text else None


def overruled(nearer: dict[str, Any], farther: dict[str, Any]) -> dict[str, Any]:
    """Two sources as one. A nearer NATS hides a farther gateway, and a key stays with its URL."""
    if nearer.get("nats_url") and not nearer.get("url"):
        return farther | {"url": None, "key": None} | nearer
    urls = {str(each["url"]).strip().rstrip("/") for each in (nearer, farther) if each.get("url")}
    return farther | ({"key": None} if len(urls) > 1 else {}) | nearer
