"""The commands that run modelyard itself: `run`, `up` and `service`."""

import importlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated

import typer

from modelyard.cli import options
from modelyard.cli.keys import sign_in_link
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say, show_json
from modelyard.cli.stacks import some_stack, until_signalled, without_gateway
from modelyard.services import NAMES
from modelyard.system.imports import importing

if TYPE_CHECKING:
    from modelyard.client import Client
    from modelyard.schemas.record import Record
    from modelyard.settings import Settings

_Submit = Callable[["Client"], Awaitable[list["Record"]]]

_GREETING = "Hello! Who are you, and what can you do for me?"


@asynchronous
async def run(
    model: options.Model,
    scheme: options.Scheme = None,
    calibrate: options.Calibrate = None,
    calibration_data: options.CalibrationData = None,
    revision: options.Revision = None,
    name: options.Name = None,
    sets: options.Sets = None,
    file: options.Overrides = None,
    as_json: options.Json = False,
    sweeps: options.Sweeps = None,
    adapter: options.Adapter = None,
    alone: options.Alone = None,
    base_model: options.BaseModel = None,
    preset: options.Preset = None,
) -> None:
    """Take a model through every stage, on a local stack of its own if none is running."""
    from modelyard.cli.overrides import overrides
    from modelyard.client.submissions import check_folder, is_sweep, make_submission, make_sweep
    from modelyard.settings import Settings

    fields = overrides(
        file,
        sets,
        sweeps,
        scheme=scheme,
        revision=revision,
        model_name=name,
        adapter=adapter,
        alone=alone,
        base_model=base_model,
        preset=preset,
        **options.calibration(calibrate, calibration_data),
    )
    sweep = is_sweep(model, fields)
    submission = make_sweep(model, fields).common if sweep else make_submission(model, fields)
    settings = Settings.load()
    check_folder(submission, settings)

    async def submit(client: "Client") -> "list[Record]":
        if sweep:
            return await client.submit_sweep(model, **fields)
        return [await client.submit(submission)]

    if await until_signalled(_run(settings, submit, as_json, sweep=sweep)):
        say("Interrupted. The submission goes on whenever a stack runs: `modelyard up`.")
        raise typer.Exit(1)


@asynchronous
async def up(as_json: options.Json = False) -> None:
    """Run the local stack until Ctrl-C, restarting whatever dies."""
    await until_signalled(_up(without_gateway(), as_json))
    say("The local stack has stopped.")


@asynchronous
async def service(name: Annotated[str, typer.Argument(help=", ".join(NAMES))]) -> None:
    """Run one service, as a Deployment does."""
    if name not in NAMES:
        raise typer.BadParameter(f"{name} is not a service. Choose from {', '.join(NAMES)}.")
    with importing():
        from modelyard.worker.process import serve

        settings = without_gateway()
        module = importlib.import_module(f"modelyard.services.{name}.service")
    await serve(name, module.open_service, settings)


async def _up(settings: "Settings", as_json: bool) -> None:
    from modelyard.client.login import has_login
    from modelyard.serving.backends import check_devices
    from modelyard.stack.supervisor import local_stack

    say("Starting the local stack.")
    say((await check_devices(settings)).message)  # without them, all but serving works
    async with local_stack(settings, NAMES) as stack:
        say(f"Ready, with its data in {settings.home}. Try `modelyard submit MODEL --wait`.")
        found = stack.endpoints
        if settings.nats_url is None and has_login(settings.home):
            say("Commands go to the gateway that you logged in to, until `modelyard logout`.")
        link = await sign_in_link(settings, found.gateway_url)
        say(f"The console, by a link that signs you in and works once: {link}")
        if as_json:
            shown = {"gateway_url": found.gateway_url, "sign_in_url": link, "pids": found.pids}
            show_json({"home": str(settings.home), **shown}, one_line=True)
        await stack.supervise(say)


async def _run(settings: "Settings", submit: _Submit, as_json: bool, *, sweep: bool) -> None:
    from modelyard.cli.record_view import conclude, conclude_all
    from modelyard.client import Client

    async with some_stack(settings) as found, Client(settings=found.settings) as client:
        records, samples = await _submit_and_settle(
            client, submit, sweep=sweep, deactivate=found.is_own
        )
    if sweep:
        conclude_all(records, as_json=as_json, samples=samples)
    else:
        conclude(records[0], as_json=as_json, sample=samples.get(records[0].submission_id))
    if found.is_own:
        which = "ID" if sweep else records[0].submission_id
        again = f"`modelyard up`, then `modelyard redeploy {which}`"
        say(f"The local stack has stopped, and serves nothing now. To deploy this again: {again}.")


async def _submit_and_settle(
    client: "Client", submit: _Submit, *, sweep: bool, deactivate: bool
) -> "tuple[list[Record], dict[str, tuple[str, str]]]":
    """The records, and by id a message and the reply of each that was deployed."""
    from modelyard.cli.following import follow, follow_all

    records = await submit(client)
    if sweep:
        say(f"Submitted {len(records)} as {records[0].submission.sweep_id}.")
        records = await follow_all(client, records, lambda record: record.is_settled)
    else:
        say(f"Submitted as {records[0].submission_id}.")
        records = [await follow(client, records[0], lambda record: record.is_settled)]
    deployed = [record.submission_id for record in records if record.status == "deployed"]
    try:
        return records, {
            each: (_GREETING, (await client.chat(each, _GREETING)).text) for each in deployed
        }
    finally:
        if deactivate:
            for each in deployed:
                await client.deactivate(each, wait=True)
