"""`leaderboard` and `votes`."""

import typer

commands = typer.Typer()
