"""What the tests of exports share."""

from pathlib import Path

import pytest
import yaml

from modelyard.client.exporting import export
from modelyard.client.transport import open_transport
from modelyard.errors import ModelyardError


async def stored(yard, model, client=None, **fields):
    record = await (client or yard.client).submit(model, **fields)
    return await yard.until(record.submission_id, lambda record: record.stage != "quantize")


async def exported(settings, record, out, **options):
    async with open_transport(settings) as transport:
        return await export(transport, record, out, settings, **options)


async def refused(settings, record, out, **options):
    """The message, from an export that has left no trace."""
    with pytest.raises(ModelyardError) as caught:
        await exported(settings, record, out, **options)
    assert not out.parent.exists()
    return caught.value.message


def folder_of(artifact):
    return Path(artifact.uri.removeprefix("file://"))


def front_matter(card):
    return yaml.safe_load(card.split("---\n")[1])


def card_of(folder):
    return (folder / "README.md").read_text()
