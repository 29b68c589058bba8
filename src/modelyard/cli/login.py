"""`login` and `logout`, and the refusal of what a gateway cannot do."""

import getpass
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from modelyard.cli import options
from modelyard.cli.output import say, show, show_json
from modelyard.errors import PermanentError

if TYPE_CHECKING:
    from modelyard.client.login import Login
    from modelyard.settings import Settings

_LONGEST_LINE = 4096


def login(
    url: Annotated[str, typer.Argument(metavar="URL", help="The gateway's address.")],
    as_json: options.Json = False,
) -> None:
    """Check a key and save it, so that commands go through that gateway.

    The key is MODELYARD_KEY if that is set. Otherwise it is asked for, or read from stdin.
    """
    import asyncio

    from modelyard.client.login import Login
    from modelyard.settings import Settings

    given = Settings.load(url=url)  # which has no key that was set beside another URL
    url, key = given.url or url, given.key if os.environ.get("MODELYARD_KEY") else None
    parts = urlsplit(url)
    if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        say(f"{url} is plain HTTP, so the key can be read on its way there.")
    key = key or Settings.load(url=url, key=_typed_key(url)).key
    if key is None:
        message = "No key was given. Type it, pipe it in, or set MODELYARD_KEY."
        raise PermanentError("bad_settings", message)
    checked, settings = Login(url, key.get_secret_value()), Settings.load()
    me = asyncio.run(_owner(checked))
    file = checked.save(settings.home)
    if as_json:
        show_json({"url": url, "name": me["name"], "role": me["role"], "file": str(file)})
    else:
        show(f"Logged in to {url} as the {me['role']} {me['name']}. The key is saved in {file}.")
    if settings.url != url and (settings.url or settings.nats_url):
        say(f"The setting {'url' if settings.url else 'nats_url'} wins over this. Unset it.")


def logout(as_json: options.Json = False) -> None:
    """Forget the saved gateway and key. The key itself stays valid."""
    from modelyard.client.login import forget_login
    from modelyard.settings import Settings

    forgotten = forget_login(Settings.load().home)
    if as_json:
        show_json({"logged_out": forgotten})
    else:
        show("Logged out." if forgotten else "There is no saved login.")


def operator_settings(command: str) -> "Settings":
    """For a command that needs the bus, and must not take a local stack for the gateway's."""
    from modelyard.client.login import has_login
    from modelyard.settings import Settings

    settings = Settings.load()
    if settings.nats_url is None and (settings.url or has_login(settings.home)):
        local = "unset url" if settings.url else "run `modelyard logout`"
        raise PermanentError(
            "needs_bus",
            f"`{command}` is the operator's, and does not go through a gateway: give --nats-url, "
            f"or {local} to use the local stack.",
        )
    return settings


def _typed_key(url: str) -> str:
    if sys.stdin.isatty():
        return getpass.getpass(f"Your key for {url}: ")
    return sys.stdin.buffer.readline(_LONGEST_LINE).decode("utf-8-sig", errors="replace")


async def _owner(login: "Login") -> Any:
    from modelyard.client.connection import connect

    async with connect(login) as gateway:
        me = await gateway.call("GET", "/me")
    if not isinstance(me, dict) or not {"name", "role"} <= me.keys():
        message = f"{login.url} does not answer as a modelyard gateway does. Check the URL."
        raise PermanentError("not_a_gateway", message)
    return me
