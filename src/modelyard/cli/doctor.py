"""The operator's commands: `doctor`, `adopt` and `manifest`."""

from dataclasses import asdict
from typing import Annotated

import typer

from modelyard.cli import options
from modelyard.cli.login import operator_settings
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show, show_json, show_table
from modelyard.errors import PermanentError
from modelyard.services import NAMES

commands = typer.Typer()
_command = commands.command(rich_help_panel="Operate")


@_command
@asynchronous
async def doctor(
    service: Annotated[
        str | None,
        typer.Option(help="Ask only for this service's rights. In a pod, its own is the default."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check the bus, the store, cluster rights, the GPU and models, and say what to fix."""
    settings = operator_settings("doctor")
    service = service or settings.own_service
    if service is not None and service not in NAMES:
        raise typer.BadParameter(f"{service} is not a service. Choose from {', '.join(NAMES)}.")
    from modelyard.doctor.examination import examine

    findings = await examine(settings, NAMES, service)
    if as_json:
        show_json([asdict(finding) for finding in findings])
    else:
        show_table(None, ((each.result, each.check, each.message) for each in findings))
    if any(finding.result == "failed" for finding in findings):
        raise typer.Exit(1)


@_command
@asynchronous
async def adopt(
    installation: Annotated[str, typer.Argument(help="An id that `modelyard doctor` has listed.")],
    yes: Annotated[bool, typer.Option("--yes", help="Go ahead. Without it, only list.")] = False,
    as_json: options.Json = False,
) -> None:
    """Have the deleter remove the services and artifacts that another installation has left."""
    from modelyard.doctor.leftovers import find_leftovers
    from modelyard.state import open_state
    from modelyard.state.adoptions import Adoptions

    settings = operator_settings("adopt")
    async with open_state(settings) as state:
        if installation == state.installation:
            raise PermanentError("rejected", f"{installation} is this installation itself.")
        others = {
            left.installation: left for left in await find_leftovers(settings, state.installation)
        }
        if installation not in others:
            known = f"Those that have: {', '.join(others)}." if others else "Nor has any other."
            raise PermanentError("not_found", f"{installation} has left nothing here. {known}")
        if yes:
            await (await Adoptions.open(state.link)).add(installation)
    if as_json:
        show_json(asdict(others[installation]) | {"adopted": yes})
    else:
        show(str(others[installation]))
    if not yes:
        say("Adopting them deletes them. If that installation runs no more, repeat with --yes.")
        raise typer.Exit(1)
    say("The deleter will remove them. `modelyard doctor` lists them until they are gone.")


@_command
@asynchronous
async def manifest(
    submission_id: options.Id,
    profiler: Annotated[bool, typer.Option("--profiler", help="The profiling replica's.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print the Deployment or InferenceService that a submission would get. Nothing is applied."""
    import yaml

    from modelyard.serving import ServiceSpec
    from modelyard.serving.kubernetes.template import render
    from modelyard.state import open_state

    settings = operator_settings("manifest")
    async with open_state(settings) as state:
        record = await state.records.get(submission_id)
    if record is None:
        raise PermanentError("not_found", f"There is no submission {submission_id}.")
    if record.artifact is None:
        cure = "Wait until it is quantized." if record.status == "pending" else "Redeploy it."
        message = f"{submission_id} is {record.status}, and has no artifact to serve. {cure}"
        raise PermanentError("no_artifact", message)
    spec = ServiceSpec.of(record, profiler=profiler, max_context=settings.max_context)
    rendered = render(spec, settings, state.installation)
    if as_json:
        show_json(rendered)
    else:
        show(yaml.safe_dump(rendered, sort_keys=False).rstrip())
