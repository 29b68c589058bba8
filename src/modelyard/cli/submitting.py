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
) -> None:
    """Submit a model to the running stack, and print its record."""
    from modelyard.cli.overrides import overrides
    from modelyard.client import Client
    from modelyard.client.submissions import make_submission

    fields = overrides(file, sets, scheme=scheme, revision=revision, model_name=name)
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
) -> None:
    """Submit the same model again, with changes. Unchanged weights are not quantized again."""
    from modelyard.cli.overrides import overrides
    from modelyard.client import Client

    fields = overrides(file, sets, scheme=scheme, revision=revision, model_name=name)
    async with Client() as client:
        record = await client.resubmit(submission_id, **fields)
        await report_deployment(client, record, wait, as_json)


async def report_deployment(client: "Client", record: "Record", wait: bool, as_json: bool) -> None:
    from modelyard.cli.record_view import conclude

    if wait:
        from modelyard.cli.following import follow

        say(f"Deploying {record.submission_id}. It goes on if you press Ctrl-C.")
        record = await follow(client, record, lambda record: record.status != "pending")
    conclude(record, as_json=as_json)
