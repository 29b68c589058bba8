"""`compare` and `comparisons`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show_json
from modelyard.cli.stacks import some_stack, until_signalled
from modelyard.errors import PermanentError

if TYPE_CHECKING:
    from modelyard.client import Client
    from modelyard.schemas.comparison import Comparison, JudgeChoice, Question

_JUDGE_KEY = "JUDGE_API_KEY"

_Html = Annotated[
    Path | None,
    typer.Option(metavar="FILE", dir_okay=False, help="Also write the report, as one HTML file."),
]


@asynchronous
async def compare(
    candidates: Annotated[
        list[str],
        typer.Argument(
            metavar="CANDIDATE…",
            help="A training run's folder, a MODEL, or the id of a submission or a sweep.",
        ),
    ],
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Held-out conversations or prompts. Else built-in ones."),
    ] = None,
    rows: Annotated[int | None, typer.Option(help="Draw at most so many. 200 by default.")] = None,
    judge: Annotated[
        str | None,
        typer.Option(
            help=f"An OpenAI-compatible URL (key in {_JUDGE_KEY}), a reward model, or me."
        ),
    ] = None,
    judge_model: Annotated[str | None, typer.Option(help="The model at the judge's URL.")] = None,
    rubric: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What makes a reply better, in plain text.")
    ] = None,
    budget: Annotated[
        int | None, typer.Option(help="The most calls to the judge. 2,000 by default.")
    ] = None,
    html: _Html = None,
    evaluate: Annotated[
        bool, typer.Option("--evaluate", help="Also profile and score what is submitted.")
    ] = False,
    scheme: options.Scheme = None,
    calibrate: options.Calibrate = None,
    calibration_data: options.CalibrationData = None,
    sets: options.Sets = None,
    file: options.Overrides = None,
    sweeps: options.Sweeps = None,
    adapter: options.Adapter = None,
    base_model: options.BaseModel = None,
    preset: options.Preset = None,
    as_json: options.Json = False,
) -> None:
    """Say which checkpoint, model or setting is best, on a local stack of its own if none runs."""
    from modelyard.cli.overrides import overrides
    from modelyard.client.candidates import check_candidates
    from modelyard.client.questions import USUAL_ROWS, make_question

    named = {"scheme": scheme, "adapter": adapter, "base_model": base_model, "preset": preset}
    fields = overrides(
        file, sets, sweeps, **named, **options.calibration(calibrate, calibration_data)
    )
    check_candidates(candidates, fields)
    if rows is not None and data is None:
        raise typer.BadParameter("It draws from a file. Give --data too.", param_hint="--rows")
    chosen = _judge(judge, rubric, model=judge_model, budget=budget)
    question = make_question(data, chosen, USUAL_ROWS if rows is None else rows)
    _check_writable(html)
    if await until_signalled(_compare(candidates, fields, question, evaluate, html, as_json)):
        say("Interrupted. It goes on whenever a stack runs, and the same command takes it up.")
        raise typer.Exit(1)


@asynchronous
async def comparisons(
    comparison_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Left out, the newest are listed.")
    ] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Stop it.")] = False,
    vote: Annotated[
        bool, typer.Option("--vote", help="Vote on pairs that its judge has seen, to check it.")
    ] = False,
    html: _Html = None,
    as_json: options.Json = False,
) -> None:
    """List the comparisons, or follow one to its answer."""
    from modelyard.cli.comparison_view import show_list
    from modelyard.cli.voting import vote_until_done
    from modelyard.client import Client
    from modelyard.settings import Settings

    if comparison_id is None and (cancel or vote or html):
        raise typer.BadParameter("Say which comparison.", param_hint="ID")
    _check_writable(html)
    async with some_stack(Settings.load(), ()) as found, Client(settings=found.settings) as client:
        if comparison_id is None:
            listed = await client.comparisons()
            if as_json:
                return show_json([each.model_dump(mode="json") for each in listed])
            return show_list(listed)
        if cancel:
            ended = await client.cancel_comparison(comparison_id)
            say(f"{comparison_id} is {ended.status}. Its candidates stay as they are.")
            return show_json(ended.model_dump(mode="json")) if as_json else None
        if found.is_own and not (await client.comparison(comparison_id)).is_over:
            cure = "It goes on under `modelyard up`, or with the command that began it."
            raise PermanentError("no_stack", f"{comparison_id} is not over. {cure}")
        if vote:
            await vote_until_done(client, await _followed(client, comparison_id))
        return await _answer(client, await _followed(client, comparison_id), html, as_json)


def _judge(name: str | None, rubric: Path | None, **given: Any) -> "JudgeChoice | None":
    from modelyard.client.questions import make_judge, read_rubric

    given["rubric"] = rubric and read_rubric(rubric)
    if name is None and any(value is not None for value in given.values()):
        raise typer.BadParameter("--judge-model, --rubric and --budget need a --judge.")
    return None if name is None else make_judge(name, **given)


def _check_writable(html: Path | None) -> None:
    if html is not None and not html.parent.is_dir():
        raise typer.BadParameter(f"There is no folder {html.parent}.", param_hint="--html")


async def _compare(
    candidates: list[str],
    fields: dict[str, Any],
    question: "Question",
    evaluate: bool,
    html: Path | None,
    as_json: bool,
) -> None:
    import os

    from modelyard.cli.following import follow_all
    from modelyard.client import Client
    from modelyard.client.candidates import submit_candidates
    from modelyard.settings import Settings

    async with some_stack(Settings.load()) as found, Client(settings=found.settings) as client:
        records = await submit_candidates(client, candidates, fields, evaluate=evaluate)
        ids = [record.submission_id for record in records]
        begun = await client.start_comparison(ids, question, os.environ.get(_JUDGE_KEY))
        say(f"Comparing {len(ids)} as {begun.comparison_id}.")
        await _answer(client, await _followed(client, begun.comparison_id), html, as_json)
        if found.is_own and evaluate:
            await follow_all(client, records, lambda record: record.is_settled)
    if found.is_own:
        say("The local stack has stopped. `modelyard up` serves the candidates again.")


async def _followed(client: "Client", comparison_id: str) -> "Comparison":
    """Once it is over. Whenever it waits for votes, they are asked for."""
    import contextlib

    from modelyard.cli.comparison_view import progress_shown
    from modelyard.cli.voting import vote_until_done

    while True:
        async with contextlib.aclosing(client.watch_comparison(comparison_id)) as states:
            with progress_shown() as update:
                async for comparison in states:
                    update(comparison)
                    if comparison.status == "voting":
                        break
        if comparison.is_over:
            return comparison
        await vote_until_done(client, comparison)


async def _answer(client: "Client", ended: "Comparison", html: Path | None, as_json: bool) -> None:
    from modelyard.cli.comparison_view import show_answer
    from modelyard.services.gateway.report_page import report_page

    if ended.status != "done":
        cause = ended.error or f"{ended.comparison_id} was cancelled."
        raise PermanentError(f"comparison_{ended.status}", cause)
    show_json(ended.model_dump(mode="json")) if as_json else show_answer(ended)
    if all(row.error for row in ended.rows):
        raise typer.Exit(1)
    if html is None:
        say(f"For charts and the replies: modelyard comparisons {ended.comparison_id} --html FILE")
        return
    page = report_page(await client.report(ended.comparison_id))
    try:
        html.write_text(page, encoding="utf-8")  # noqa: ASYNC240 (nothing else is running)
    except OSError as error:
        raise PermanentError("bad_file", f"Cannot write {html}: {error.strerror}.") from error
    say(f"The report is in {html}.")
