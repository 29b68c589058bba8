"""`profile`."""

import typer

commands = typer.Typer()
