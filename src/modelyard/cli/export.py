"""`modelyard export`: a submission as a folder to publish."""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show, show_json
from modelyard.cli.stacks import some_stack, until_signalled


@asynchronous
async def export(
    submission_id: options.Id,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    scheme: Annotated[
        Literal["w8a8", "fp8", "w4a16", "none"] | None,
        typer.Option(
            case_sensitive=False, help="By default the one that was served. none is unquantized."
        ),
    ] = None,
    base_model: Annotated[
        str | None,
        typer.Option(help="For an attached LoRA: a Hub id or folder, if its base has moved."),
    ] = None,
    as_json: options.Json = False,
    calibrate: options.Calibrate = None,
    calibration_data: options.CalibrationData = None,
) -> None:
    """Write a submission's weights, template, sampling and model card, ready to publish."""
    from modelyard.client import Client
    from modelyard.settings import Settings

    choices = options.calibration(calibrate, calibration_data)

    async def work() -> None:
        async with (
            some_stack(Settings.load(), services=()) as found,
            Client(settings=found.settings) as client,
        ):
            made = await client.export(
                submission_id, out, scheme=scheme, base_model=base_model, **choices
            )
        if as_json:
            show_json(made.model_dump(mode="json"))
            return
        size = f"{sum(made.files.values()) / 1e6:,.1f} MB"
        kind = "calibrated " * made.calibrated + made.scheme
        form = "unquantized" if made.scheme == "none" else f"as {kind}"
        show(f"{made.path} holds {made.submission_id}, {form}: {size}.")
        for note in made.notes:
            show(f"- {note}")
        upload = f"hf upload OWNER/NAME {shlex.quote(str(made.path))}"
        show(f"Read its README.md and add a licence. Then `{upload}` publishes it.")

    if await until_signalled(work()):
        say("Interrupted. Nothing was exported.")
        raise typer.Exit(1)
