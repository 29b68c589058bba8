"""`leaderboard` and `votes`."""

import gc
import sys
from collections.abc import Iterator, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import printable, say, show_json, show_table
from modelyard.schemas.flags import flags_in_words

if TYPE_CHECKING:
    from modelyard.arena.leaderboard import Row

commands = typer.Typer()


class Format(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    DPO = "dpo"
    KTO = "kto"


@commands.command(rich_help_panel="Look")
@asynchronous
async def leaderboard(
    battles: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Rate this CSV, JSON Lines or JSON file of model_a, model_b and winner instead.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Rank the models by people's votes, with 95% intervals."""
    rows = await _live_rows() if battles is None else _rows_of_file(battles)
    if as_json:
        show_json([row.model_dump(mode="json") for row in rows])
    elif rows:
        _show(rows)
    elif battles is None:
        say("There are no submissions yet. Try `modelyard submit MODEL`.")
    else:
        say(f"{battles} holds no battles.")


@commands.command(rich_help_panel="Look")
@asynchronous
async def votes(
    context: typer.Context,
    form: Annotated[
        Format,
        typer.Option(
            "--format",
            case_sensitive=False,
            help="Votes as CSV or JSON Lines; or for TRL, battles' text (dpo) or thumbs (kto).",
        ),
    ] = Format.CSV,
    as_json: Annotated[bool, typer.Option("--json", help="JSON Lines in place of CSV.")] = False,
) -> None:
    """Print every counted vote, the oldest first, or the text of votes to train on."""
    from modelyard.client.transport import open_transport
    from modelyard.schemas.arena import NOTE
    from modelyard.settings import Settings

    if as_json and form is Format.CSV:
        form, source = Format.JSONL, context.get_parameter_source("form")
        if source and source.name == "COMMANDLINE":
            say("--json replaces --format csv, so this is JSON Lines.")
    async with open_transport(Settings.load()) as transport:
        shown = printable if sys.stdout.isatty() else str
        async for line in transport.votes(form.value):
            if form is not Format.CSV and line.startswith(NOTE):
                say(line.removeprefix(NOTE).rstrip())
            else:
                sys.stdout.buffer.write(shown(line).encode())


async def _live_rows() -> list["Row"]:
    from modelyard.client.transport import open_transport
    from modelyard.settings import Settings

    gc.disable()  # it would take half the time, walking rows that are all still needed
    async with open_transport(Settings.load()) as transport:
        return await transport.leaderboard()


def _rows_of_file(path: Path) -> list["Row"]:
    from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

    from modelyard.arena.battle_files import read_battles, respelled, respellings
    from modelyard.arena.leaderboard import leaderboard_of
    from modelyard.arena.ratings import Method, rate
    from modelyard.arena.tally import Tally
    from modelyard.settings import Settings

    settings = Settings.load()
    battles = read_battles(path)
    if names := respellings(battles):
        battles = respelled(battles, names)
        say("Counted " + ", ".join(f"{rare} as {usual}" for rare, usual in names.items()) + ".")
    if mirrored := sum(battles.pop(key) for key in list(battles) if key[0] == key[1]):
        say(f"Battles of a model against itself are left out: {mirrored:,}.")
    tally = Tally().with_battles(battles)
    if settings.anchor_model is not None and settings.anchor_model not in tally.models:
        say(f"The anchor {settings.anchor_model} is not in {path}, so the mean rating is 1000.")
    method = Method(settings.rating_prior_points, settings.anchor_model, settings.anchor_rating)
    with threadpool_limits(1, "blas"):  # at this size, more threads only wait for each other
        return leaderboard_of(rate(tally, method))


def _show(rows: Sequence["Row"]) -> None:
    headers = ["rank", "model", "rating", "95% interval", "battles", "won"]
    if any(row.status for row in rows):
        headers += ["status", "requests/s", "friendly"]
        headers += ["flags"] * any(row.flags for row in rows)
    show_table(headers, (cells[: len(headers)] for cells in _lines(rows)))
    if len({(row.ranking_group, row.pool) for row in rows if row.rank}) > 1:
        say("Models of different pools have never met, so their ratings cannot be compared.")


def _lines(rows: Sequence["Row"]) -> Iterator[tuple[object, ...]]:
    def heading(row: "Row") -> str:
        group = f" ({row.ranking_group})" if row.ranking_group else ""
        return f"pool {pools[row.pool]}{group}" if row.rank else "no battles yet"

    def shown(value: float | None, form: str) -> str | None:
        return None if value is None else format(value, form)

    pools = {pool: n for n, pool in enumerate(dict.fromkeys(row.pool for row in rows), 1)}
    several, above = len({row.pool for row in rows if row.rank}) > 1, None
    for row in rows:
        if several and heading(row) != above:
            above = heading(row)
            yield "", f"-- {above}"
        named = row.model_name != row.submission_id
        yield (
            row.rank,
            f"{row.submission_id} ({row.model_name})" if named else row.submission_id,
            shown(row.celo_rating, ".0f"),
            row.celo_interval and "{:.0f} to {:.0f}".format(*row.celo_interval),
            shown(row.num_battles, ","),
            shown(row.win_ratio, ".1%"),
            row.status,
            shown(row.throughput_at_slo or row.throughput_3p7s, ".2f"),
            shown(row.family_friendly_score, ".2f"),
            flags_in_words(row.flags or ()),
        )
