"""`profile`."""

from typing import Annotated

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show_json, show_table

commands = typer.Typer()


def _positive(seconds: float) -> float:
    if not 0 < seconds < float("inf"):
        raise typer.BadParameter("It should be a number of seconds above 0.")
    return seconds


@commands.command(rich_help_panel="Without a stack")
@asynchronous
async def profile(
    url: Annotated[str, typer.Argument(metavar="URL", help="The base URL, with or without /v1.")],
    model: Annotated[str, typer.Option(help="The name under which the server has the model.")],
    tokenizer: Annotated[
        str | None,
        typer.Option(help="A Hub id, folder or tokenizer.json. Left out, the server counts."),
    ] = None,
    slo: Annotated[
        float, typer.Option(callback=_positive, help="The target for mean latency, in seconds.")
    ] = 3.7,
    slo_only: Annotated[
        bool, typer.Option("--slo-only", help="Seek only that target, and not 3.7 s as well.")
    ] = False,
    input_tokens: Annotated[
        int | None, typer.Option(min=1, help="Left out, 1024 or what the context allows.")
    ] = None,
    output_tokens: Annotated[
        int | None, typer.Option(min=1, help="Left out, 64 or what the context allows.")
    ] = None,
    best_of: Annotated[int, typer.Option(min=1, max=16, help="Samples for each request.")] = 1,
    max_concurrency: Annotated[int, typer.Option(min=1, help="The most requests at once.")] = 256,
    seconds: Annotated[
        float, typer.Option(callback=_positive, help="Start no further level after this long.")
    ] = 300,
    as_json: options.Json = False,
) -> None:
    """Measure latency and throughput against concurrency, on any OpenAI-compatible server."""
    from modelyard.cli.evaluation_view import profile_rows, show_latencies
    from modelyard.schemas.prompting import GenerationParams
    from modelyard.services.checker.standalone import profile_server
    from modelyard.services.checker.sweep import Plan
    from modelyard.settings import Settings

    sizes = {"max_input_tokens": input_tokens, "max_output_tokens": output_tokens}
    given = {name: size for name, size in sizes.items() if size is not None}
    params = GenerationParams(best_of=best_of, **given)
    plan = Plan(
        slo_seconds=slo, max_concurrency=max_concurrency, seconds=seconds, slo_only=slo_only
    )
    result = await profile_server(url, model, tokenizer, params, plan, Settings.load(), say)
    if as_json:
        show_json(result.model_dump(mode="json"))
    else:
        show_table(None, profile_rows(result))
        show_latencies(result)
