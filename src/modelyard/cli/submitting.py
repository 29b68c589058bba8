"""`submit` and `resubmit`."""

from typing import TYPE_CHECKING

from modelyard.cli import options
from modelyard.cli.options import asynchronous
from modelyard.cli.output import say

if TYPE_CHECKING:
    from modelyard.client import Client
    from modelyard.schemas.record import Record


@asynchronous
async def submit(
    model: options.Model,
    wait: options.Wait = False,
    scheme: options.Scheme = None,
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
    """Submit a model to the running stack, and print its record."""
    from modelyard.cli.overrides import overrides
    from modelyard.client import Client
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
    )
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


async def _report_sweep(
    client: "Client", records: list["Record"], wait: bool, as_json: bool
) -> None:
    from modelyard.cli.record_view import conclude_all

    submitted = f"Submitted {len(records)} as {records[0].submission.sweep_id}."
    say(submitted + " They go on if you press Ctrl-C." * wait)
    if wait:
        from modelyard.cli.following import follow_all

        records = await follow_all(client, records, lambda record: record.status != "pending")
    conclude_all(records, as_json=as_json)
