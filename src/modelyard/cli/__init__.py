"""The `modelyard` command. Its modules import lazily, so that each command starts quickly."""

import gc
import io
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from modelyard.cli import (
    arena,
    backup,
    chatting,
    comparing,
    doctor,
    export,
    inspecting,
    keys,
    lifecycle,
    listing,
    login,
    profile,
    quantize,
    running,
    submitting,
)
from modelyard.cli.options import key_and_value
from modelyard.cli.output import Saying, say
from modelyard.errors import ModelyardError

_WRONG_CALLS = ("bad_settings", "bad_submission", "bad_file", "needs_yes", "cannot_calibrate")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Find the best": (comparing.compare, comparing.comparisons, export.export),
    "Submit": (running.run, submitting.submit, submitting.resubmit, chatting.chat),
    "Look": (inspecting.status, listing.list_, inspecting.logs, inspecting.tail),
    "Manage": (
        lifecycle.deactivate,
        lifecycle.redeploy,
        lifecycle.retry,
        lifecycle.teardown,
        lifecycle.pin,
    ),
    "Use a shared installation": (login.login, login.logout),
    "Operate": (running.up, running.service),
    "Without a stack": (quantize.quantize,),
}
for panel, commands in _PANELS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=panel)(command)
for module in (arena, backup, doctor, keys, profile):
    app.add_typer(module.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"modelyard {version('modelyard')}")
        raise typer.Exit


@app.callback()
def _root(
    home: Annotated[Path | None, typer.Option(help="The local stack's data folder.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file of settings.")] = None,
    nats_url: Annotated[str | None, typer.Option(help="A NATS server to use.")] = None,
    setting: Annotated[
        list[str] | None, typer.Option("--setting", "-s", metavar="KEY=VALUE", help="Any setting.")
    ] = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize, deploy, stress-check, rank and tear down Hugging Face chat models."""
    given = dict(map(key_and_value, setting or []))
    if given:
        from modelyard.settings import Settings

        Settings.check_names(given)
    flags = given | {"home": home, "config": config, "nats_url": nats_url}
    if (nats_url or given.get("nats_url")) and "url" not in given:
        os.environ.pop("MODELYARD_URL", None)  # which would win over a variable beside it
    # As variables, flags win over those that were set, and reach child processes too.
    os.environ.update({f"MODELYARD_{k.upper()}": str(v) for k, v in flags.items() if v is not None})


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may not fit the locale
    news = logging.getLogger("modelyard.client")
    news.setLevel(logging.INFO)
    news.addHandler(Saying())
    try:
        app(prog_name="modelyard")
    except ModelyardError as error:
        if "--json" in sys.argv:
            typer.echo(json.dumps({"error": {"code": error.code, "message": error.message}}))
        say(f"Error: {error.message}")
        sys.exit(2 if error.code in _WRONG_CALLS else 1)
    finally:
        gc.freeze()  # or the interpreter would walk it all as it ends
