"""`keys create`, `list`, `revoke` and `link`."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show, show_json, show_table
from modelyard.errors import PermanentError

if TYPE_CHECKING:
    from modelyard.client.transport import KeyRing
    from modelyard.schemas.keys import Key
    from modelyard.settings import Settings

commands = typer.Typer()
_keys = typer.Typer(no_args_is_help=True, help="Make, list and revoke the gateway's keys.")
commands.add_typer(_keys, name="keys", rich_help_panel="Operate")


@_keys.command()
@asynchronous
async def create(
    name: Annotated[str, typer.Argument(help="Whose it is. A developer's is their developer_uid.")],
    role: Annotated[Literal["developer", "voter", "admin"], typer.Option()] = "developer",
    live_models: Annotated[
        int | None, typer.Option(min=0, help="A developer's quota, in place of the setting's.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Make a key, and print it. Only its hash is stored."""
    if not name.strip() or not name.isprintable():
        raise typer.BadParameter("NAME should be printable text, such as alice.")
    if live_models is not None and role != "developer":
        raise typer.BadParameter("--live-models is for a developer's key.")
    async with _opened() as keys:
        key, secret = await keys.create(name, role, live_models=live_models)
    if as_json:
        show_json(_as_json(key) | {"key": secret})
    else:
        say(f"The {role} key {key.key_id} for {key.name}. It cannot be shown again:")
        show(secret)


@_keys.command("list")
@asynchronous
async def list_(as_json: options.Json = False) -> None:
    """List the keys, without their secrets."""
    async with _opened() as keys:
        _show_keys(await keys.list(), as_json)


@_keys.command()
@asynchronous
async def revoke(
    which: Annotated[
        str, typer.Argument(metavar="ID_OR_NAME", help="A key's id, or a name for all of its keys.")
    ],
    as_json: options.Json = False,
) -> None:
    """Revoke a key at once, and end its open requests. Its submissions stay."""
    async with _opened() as keys:
        _show_keys(await keys.revoke(which), as_json)


@_keys.command()
@asynchronous
async def link(
    url: Annotated[
        str | None, typer.Option(help="The gateway's address. Left out, the one in use.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Print a link that signs one browser in to the console, as an admin."""
    from modelyard.client.login import find_gateway
    from modelyard.settings import Settings

    if login := find_gateway(settings := Settings.load()):
        async with _opened() as keys:
            made = await keys.sign_in_link(url or login.url)
    else:
        made = await sign_in_link(settings, url)
    if as_json:
        show_json({"sign_in_url": made})
    else:
        show(made)


async def sign_in_link(settings: "Settings", gateway_url: str | None) -> str:
    """Over NATS, whatever gateway the user has logged in to."""
    from modelyard.client.over_nats import open_over_nats
    from modelyard.state.endpoints import Endpoints

    async with open_over_nats(settings) as transport:
        local = Endpoints.read(settings.home)
        gateway_url = gateway_url or (local.gateway_url if local else None)
        if gateway_url is None:
            raise PermanentError(
                "no_gateway", "No local stack has a gateway. Give the gateway's address in --url."
            )
        return await (await transport.keys()).sign_in_link(gateway_url)


@contextlib.asynccontextmanager
async def _opened() -> "AsyncIterator[KeyRing]":
    from modelyard.client.transport import open_transport
    from modelyard.settings import Settings

    async with open_transport(Settings.load()) as transport:
        yield await transport.keys()


def _as_json(key: "Key") -> dict[str, Any]:
    return key.model_dump(mode="json", exclude={"format_version"}) | {"state": key.state}


def _show_keys(keys: "Sequence[Key]", as_json: bool) -> None:
    if as_json:
        show_json([_as_json(key) for key in keys])
    elif not keys:
        say("There are no keys yet. Make one with `modelyard keys create NAME`.")
    else:
        rows = ((k.key_id, k.name, k.role, k.live_models, k.created.date(), k.state) for k in keys)
        show_table(("Id", "Name", "Role", "Quota", "Made", "State"), rows)
