"""`submit` and `resubmit`."""

import contextlib
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say

if TYPE_CHECKING:
    from modelyard.client import Client
    from modelyard.schemas.record import Record

_All = Annotated[
    bool, typer.Option("--all", help="MODEL is a training run's folder: submit its checkpoints.")
]
_Watch = Annotated[
    bool, typer.Option("--watch", help="As --all, and then new ones until the training ends.")
]
_Evaluate = Annotated[
    bool, typer.Option("--evaluate", help="Profile and score a run's checkpoints too.")
]


@asynchronous
async def submit(
    model: options.Model,
    wait: options.Wait = False,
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
    whole_run: _All = False,
    watch: _Watch = False,
    evaluate: _Evaluate = False,
) -> None:
    """Submit a model to the running stack, and print its record."""
    from modelyard.cli.overrides import overrides
    from modelyard.client import Client
    from modelyard.client.naming import refuse_a_run
    from modelyard.client.submissions import is_sweep, make_submission, make_sweep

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
    if whole_run or watch:
        await _submit_run(model, fields, watch, evaluate, wait, as_json)
        return
    refuse_a_run(model, fields)
    if is_sweep(model, fields):
        make_sweep(model, fields)  # so that no mistyped field is taken for an argument below
        async with Client() as client:
            await _report_sweep(client, await client.submit_sweep(model, **fields), wait, as_json)
        return
    submission = make_submission(model, fields)
    async with Client() as client:
        await report_deployment(client, await client.submit(submission), wait, as_json)


@asynchronous
async def resubmit(
    submission_id: options.Id,
    wait: options.Wait = False,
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
    """Submit the same model again, with changes. Unchanged weights are not quantized again."""
    from modelyard.cli.overrides import overrides
    from modelyard.client import Client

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
    async with Client() as client:
        if fields.get("sweep") is not None:
            records = await client.resubmit_sweep(submission_id, **fields)
            await _report_sweep(client, records, wait, as_json)
        else:
            record = await client.resubmit(submission_id, **fields)
            await report_deployment(client, record, wait, as_json)


async def report_deployment(client: "Client", record: "Record", wait: bool, as_json: bool) -> None:
    from modelyard.cli.record_view import conclude

    if wait:
        from modelyard.cli.following import follow

        say(f"Deploying {record.submission_id}. It goes on if you press Ctrl-C.")
        record = await follow(client, record, lambda record: record.status != "pending")
    conclude(record, as_json=as_json)


async def _submit_run(
    run: str, fields: dict[str, Any], watch: bool, evaluate: bool, wait: bool, as_json: bool
) -> None:
    import asyncio

    from modelyard.client import Client
    from modelyard.client.naming import check_fields

    check_fields(fields)  # so that no mistyped field is taken for an argument below
    async with Client() as client:
        if not watch:
            records = await client.submit_run(run, evaluate=evaluate, **fields)
            await _report_all(client, records, wait, as_json)
            return
        taken: dict[str, None] = {}
        watching = client.watch_run(run, evaluate=evaluate, **fields)
        try:
            async with contextlib.aclosing(watching):
                async for record in watching:
                    say(f"{record.submission_id} is {record.status}.")
                    taken[record.submission_id] = None
            say("The training has ended.")
        except asyncio.CancelledError:  # Ctrl-C, which is how a watch is meant to be ended
            wait = False
        await _report_all(client, [await client.status(each) for each in taken], wait, as_json)


async def _report_sweep(
    client: "Client", records: list["Record"], wait: bool, as_json: bool
) -> None:
    submitted = f"Submitted {len(records)} as {records[0].submission.sweep_id}."
    say(submitted + " They go on if you press Ctrl-C." * wait)
    await _report_all(client, records, wait, as_json)


async def _report_all(client: "Client", records: list["Record"], wait: bool, as_json: bool) -> None:
    from modelyard.cli.record_view import conclude_all

    if wait:
        from modelyard.cli.following import follow_all

        records = await follow_all(client, records, lambda record: record.status != "pending")
    conclude_all(records, as_json=as_json)
