"""`modelyard quantize`: the quantizer alone, with no bus."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from modelyard.cli import options
from modelyard.cli.output import say

if TYPE_CHECKING:
    from modelyard.schemas.artifact import Manifest
    from modelyard.schemas.progress import Progress as Step
    from modelyard.services.quantizer.calibrating import Calibration
    from modelyard.settings import Settings

_PROGRESS_LINES = 4
_OFFER = "That is far from the original. With --calibrate it comes closer, at the same size."


def quantize(
    model: Annotated[str, typer.Argument(help="A Hub id or URL, id@revision, or a folder.")],
    out: Annotated[Path, typer.Argument(help="A new or empty folder for the artifact.")],
    scheme: Annotated[
        Literal["w8a8", "fp8", "w4a16", "none"] | None,
        typer.Option(
            case_sensitive=False,
            help="By default fp8 if the serving GPU's compute capability, as set in "
            "compute_capability or else detected, is 8.9 or more. Otherwise w8a8.",
        ),
    ] = None,
    device: Annotated[
        Literal["auto", "cpu", "cuda"] | None,
        typer.Option(
            case_sensitive=False,
            help="Where to compute. By default auto, which merges, calibrates and verifies on a "
            "GPU if there is one, and leaves plain rounding to the CPU.",
        ),
    ] = None,
    verify: Annotated[
        bool | None,
        typer.Option(help="Measure KL from the original. By default, only for w4a16."),
    ] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    base_model: options.BaseModel = None,
    calibrate: options.Calibrate = None,
    calibration_data: options.CalibrationData = None,
) -> None:
    """Quantize a model into a folder that transformers and vLLM load."""
    import asyncio
    import json

    from modelyard.services.quantizer.export import export
    from modelyard.services.quantizer.fidelity import should_be_calibrated
    from modelyard.services.quantizer.plan import make_plan
    from modelyard.services.quantizer.schemes import default_scheme
    from modelyard.services.quantizer.steps import StepClock
    from modelyard.settings import Settings

    started, settings = time.monotonic(), Settings()
    out = out.expanduser().absolute()
    options.calibration(calibrate, calibration_data)
    made = scheme or default_scheme(settings.serving_capability)
    calibration = _calibration(calibrate, calibration_data, made, settings, chosen=bool(scheme))

    async def work() -> "tuple[Manifest, str | None]":
        plan = await make_plan(
            _absolute(model),
            revision=revision,
            scheme=made,
            max_bytes=settings.max_model_bytes,
            base_model=base_model and _absolute(base_model),
            calibration=calibration,
        )
        with _progress_on_stderr() as (progress, on_step):
            clock = StepClock(on_step)
            manifest = await export(
                plan,
                out,
                device=device or settings.quantize_device,
                verify=settings.verify if verify is None else verify,
                progress=clock.between(progress),
                on_layer=clock,
            )
        return manifest, plan.revision

    manifest, commit = asyncio.run(work())
    seconds = time.monotonic() - started
    if as_json:
        facts = {"path": str(out), "revision": commit, "bytes": manifest.bytes, "seconds": seconds}
        typer.echo(json.dumps(facts | manifest.model_dump(mode="json"), indent=2))
    else:
        typer.echo("\n".join(_summary(manifest, out, seconds)))
    if should_be_calibrated(manifest, settings):
        typer.echo(_OFFER, err=as_json)


def _calibration(
    calibrate: bool | None, file: Path | None, scheme: str, settings: "Settings", *, chosen: bool
) -> "Calibration | None":
    from modelyard.schemas.calibration import wants_calibration
    from modelyard.services.quantizer.calibrating import Calibration, calibrates

    asked = wants_calibration(calibrate, file)
    if not calibrates(asked, scheme, by_default=settings.calibrate, chosen=chosen):
        return None
    if file is None:
        return Calibration()
    from modelyard.documents.calibration_data import read_calibration_data

    data, notes = read_calibration_data(file.expanduser())
    for note in notes:
        say(note)
    return Calibration(data=data)


def _absolute(model: str) -> str:
    return str(Path(model).absolute()) if model and Path(model).exists() else model


def _summary(manifest: "Manifest", out: Path, seconds: float) -> Iterator[str]:
    from modelyard.services.quantizer.devices import describe_devices

    model, fidelity = manifest.model, manifest.fidelity
    yield (
        f"{out} holds {model.architecture} ({model.num_parameters:,} parameters) as "
        f"{manifest.scheme}: {manifest.bytes / 1e6:,.1f} MB, in {seconds:.1f} s."
    )
    if manifest.calibration:
        yield f"It is {manifest.calibration.describe()}."
    if manifest.devices:
        yield describe_devices(manifest.devices)
    if fidelity.worst_tensor is not None:
        yield (
            f"Relative error: {fidelity.mean_relative_error:.2%} on average, "
            f"{fidelity.worst_relative_error:.2%} at worst, in {fidelity.worst_tensor}."
        )
    if fidelity.kl is not None:
        yield (
            f"Against the original: KL {fidelity.kl:.3g}, "
            f"top-1 agreement {fidelity.top1_agreement:.1%}."
        )
    yield from manifest.notes


@contextmanager
def _progress_on_stderr() -> "Iterator[tuple[Callable[[int, int], None], Callable[[Step], None]]]":
    """A bar on a terminal; elsewhere, a few lines."""
    from modelyard.services.quantizer.steps import StepLines

    if sys.stderr.isatty():
        from rich.console import Console, Group
        from rich.live import Live
        from rich.progress import BarColumn, DownloadColumn, Progress

        screen = Console(stderr=True)
        bar = Progress(*Progress.get_default_columns(), DownloadColumn(), console=screen)
        steps = Progress(BarColumn(), "{task.description}", console=screen)
        task, part = bar.add_task("Quantizing", total=None), steps.add_task("", visible=False)

        def show(step: "Step") -> None:
            bar.update(task, visible=step.done == step.total)
            steps.update(
                part,
                description=step.describe(),
                visible=step.done < step.total,
                completed=step.done,
                total=step.total,
            )

        with Live(Group(bar, steps), console=screen, transient=True):
            yield lambda done, total: bar.update(task, completed=done, total=total), show
        return
    shown = {0}

    def report(done: int, total: int) -> None:
        if (step := done * _PROGRESS_LINES // max(total, 1)) not in shown:
            shown.add(step)
            typer.echo(f"Quantized {done / 1e6:,.1f} of {total / 1e6:,.1f} MB", err=True)

    yield report, StepLines(say)
