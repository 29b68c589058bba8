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
from modelyard.cli.output import printable, say, show, show_json, show_table
from modelyard.schemas.flags import flags_in_words

if TYPE_CHECKING:
    from modelyard.arena.board import Board, Entry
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
    failed: Annotated[
        bool, typer.Option("--failed", help="Also list failed submissions. --json always does.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Rank the models by people's votes, and say which to keep."""
    from modelyard.arena.board import board_of

    rows = await _live_rows() if battles is None else _rows_of_file(battles)
    if as_json:
        show_json([row.model_dump(mode="json") for row in rows])
    elif rows:
        _show(board_of(rows, failed=failed), len(rows))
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


def _show(board: "Board", rows: int) -> None:
    groups = list(_groups(board))
    entries = [entry for _, members in groups for entry in members]
    headers = ["rank", "model", "rating", "95% interval", "battles", "won"]
    if any(entry.status for entry in entries):
        headers += ["status", "requests/s", "friendly"]
        headers += ["notes"] * any(entry.flags or entry.retired_because for entry in entries)
    lines: list[Sequence[object]] = []
    for heading, members in groups:
        lines += [("", f"-- {heading}")] * bool(heading)
        lines += [_cells(entry)[: len(headers)] for entry in members]
    show_table(headers, lines)
    for number, pool in enumerate(board.pools, 1):
        show(f"\nPool {number}: {pool.verdict}" if board.pools[1:] else f"\n{pool.verdict}")
    if board.pools[1:]:
        say("Models of different pools have never met, so their ratings cannot be compared.")
    if left_out := rows - len(entries):
        say(f"Failed, or torn down with no vote: {left_out:,} more. --failed lists them.")


def _groups(board: "Board") -> Iterator[tuple[str, Sequence["Entry"]]]:
    for number, pool in enumerate(board.pools, 1):
        group = f" ({pool.ranking_group})" if pool.ranking_group else ""
        yield f"pool {number}{group}" if board.pools[1:] else "", pool.ranked
        if pool.provisional:
            yield f"provisional: under {board.ranked_from_battles} battles", pool.provisional
    if board.unrated:
        yield "no battles yet" if board.pools else "", board.unrated


def _cells(entry: "Entry") -> tuple[object, ...]:
    def shown(value: float | None, form: str) -> str | None:
        return None if value is None else format(value, form)

    name, score = entry.submission_id, shown(entry.family_friendly_score, ".2f")
    about = ", ".join(each for each in (entry.model_name, entry.differs) if each not in ("", name))
    ends = entry.family_friendly_interval
    return (
        entry.rank,
        f"{name} ({about})" if about else name,
        shown(entry.steady_rating, ".0f"),
        entry.steady_interval and "{:.0f} to {:.0f}".format(*entry.steady_interval),
        shown(entry.num_battles, ","),
        shown(entry.win_ratio, ".1%"),
        entry.status,
        shown(entry.throughput_at_slo or entry.throughput_3p7s, ".2f")
        or (entry.throughput_at_least and f"over {entry.throughput_at_least:.2f}"),
        "{} ({:.2f} to {:.2f})".format(score, *ends) if ends else score,
        "; ".join(filter(None, (flags_in_words(entry.flags or ()), entry.retired_because))),
    )
