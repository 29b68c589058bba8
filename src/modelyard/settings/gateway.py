"""Settings of the HTTP API and the console."""

import re
from typing import Annotated

from pydantic import (
    AfterValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    SecretStr,
    field_validator,
)

from modelyard.settings.sections import Section

_SHORTEST_KEY = 16


def _origin(text: str) -> str:
    """As a browser sends it."""
    origin = re.sub(r"^(https://[^/]+):443$|^(http://[^/]+):80$", r"\1\2", text.strip(" /").lower())
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError("must be a scheme and a host with no path, like https://app.example, or *")
    return origin


class GatewaySettings(Section):
    gateway_host: str = "127.0.0.1"
    """The address that the gateway listens on."""
    gateway_port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """The gateway's port. Unset, it is a free one on the local stack, and 8080 elsewhere."""
    endpoint_url: Annotated[str, Field(pattern="^https?://")] | None = None
    """Where others reach `endpoint_port`. Unset, that port is on loopback, or on a cluster shut."""
    endpoint_port: Annotated[int, Field(ge=1, le=65_535)] | None = None
    """The keyless port of records' endpoints. Unset, a free one, or 8081 with `endpoint_url`."""
    cors_origins: tuple[Annotated[str, AfterValidator(_origin)], ...] = ()
    """The origins, as in `https://app.example`, whose pages may call the gateway. `*` is any."""
    admin_key: SecretStr | None = None
    """A first admin key, of 16 characters or more. Unset, the local stack makes one."""
    live_models_per_developer: NonNegativeInt = 10
    """How many pending or deployed models a developer may have, unless their key says otherwise."""
    upload_bytes_per_developer: ByteSize = ByteSize(200 * 10**9)
    """How much a developer's uploaded folders may hold in all. With 0 they upload nothing."""
    requests_per_minute: PositiveInt = 6000
    """How many requests a developer's or voter's key may send to one gateway replica."""
    open_requests_per_key: PositiveInt = 256
    """How many requests and streams such a key may have open on one replica."""
    max_body_bytes: ByteSize = ByteSize(4 * 2**20)
    """The largest request body that the gateway reads."""

    @field_validator("admin_key")
    @classmethod
    def _is_usable(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        text = key.get_secret_value().strip()  # a Secret made from a file ends in a newline
        if len(text) < _SHORTEST_KEY or not all("!" <= character <= "~" for character in text):
            raise ValueError(f"must be {_SHORTEST_KEY} or more ASCII characters, without spaces")
        return SecretStr(text)
