"""The arguments and options that several commands share."""

import functools
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import typer

P = ParamSpec("P")

Id = Annotated[str, typer.Argument(metavar="ID", help="A submission's id.")]
Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A Hub id or URL, id@revision, a folder, or a JSON, YAML or TOML submission file.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show progress until it is done.")]
Scheme = Annotated[str | None, typer.Option(help="w8a8, fp8, w4a16 or none.")]
Calibrate = Annotated[
    bool | None,
    typer.Option(
        "--calibrate/--no-calibrate",
        help="Make w4a16 or w8a8 closer to the original, by running the model as it is rounded.",
    ),
]
CalibrationData = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Calibrate on these conversations or this text, not the model's own."
    ),
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the repo.")]
Name = Annotated[str | None, typer.Option(help="The name to show for the model.")]
Sets = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Any field, parameter or template of the submission, such as temperature=0.8.",
    ),
]
Sweeps = Annotated[
    list[str] | None,
    typer.Option(
        "--sweep",
        metavar="KEY=A,B,C",
        help="A submission for each value, as in temperature=0.7,1.0. Several sweeps multiply.",
    ),
]
Adapter = Annotated[
    str | None,
    typer.Option(help="auto, merge or attach: whether a LoRA is served on its shared base."),
]
BaseModel = Annotated[
    str | None,
    typer.Option(help="For a LoRA: a Hub id or folder to use in place of the base that it names."),
]
Preset = Annotated[
    str | None,
    typer.Option(help="assistant, for whole replies; or chaiverse, for one line of role-play."),
]
Alone = Annotated[
    bool | None, typer.Option("--alone/--no-alone", help="Give it an inference service of its own.")
]
Overrides = Annotated[
    Path | None, typer.Option("--with", metavar="FILE", help="A file of submission fields.")
]


def key_and_value(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise typer.BadParameter(f"{text!r} should have the form KEY=VALUE.")
    return key.strip().lower().replace("-", "_"), value


def calibration(calibrate: bool | None, data: Path | None) -> dict[str, Any]:
    """The two options, as fields."""
    if data and calibrate is False:
        raise typer.BadParameter("--no-calibrate takes no --calibration-data. Leave one out.")
    return {"calibrate": calibrate, "calibration_data": data}


def asynchronous(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Lets typer call a coroutine function."""

    @functools.wraps(command)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        import asyncio

        asyncio.run(command(*args, **kwargs))

    return call
