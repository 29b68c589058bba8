import asyncio
import gc
import json
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from modelyard.cli import app
from tests.records import after, failure, pending

NAMES = [f"m{number:02}" for number in range(23)]
NEWEST = NAMES[::-1]


@pytest.fixture
async def listing(yard):
    """Lists 23 submissions, of which every other has failed."""
    for number, name in reversed(list(enumerate(NAMES))):
        record = after(pending(name), failure("quantize")) if number % 2 else pending(name)
        time = record.timestamp + timedelta(hours=number)
        await yard.state.records.create(record.model_copy(update={"timestamp": time}))
    environment = {"MODELYARD_NATS_URL": yard.settings.nats_url.get_secret_value()}

    async def run(*flags, status=0):
        result = await asyncio.to_thread(CliRunner().invoke, app, ["list", *flags], env=environment)
        assert result.exit_code == status, result.output
        if "--json" in flags:
            return [record["submission_id"] for record in json.loads(result.stdout)], result.stderr
        return [line.split()[0] for line in result.stdout.splitlines()[1:]], result.stderr

    yield run
    gc.enable()  # the command counts on its process ending


async def test_a_person_gets_a_page_of_the_newest_and_is_told_of_the_rest(listing):
    assert await listing() == (NEWEST[:20], "3 more. See them with --page 2, or with --all.\n")
    assert await listing("--page", "2") == (NEWEST[20:], "")
    assert await listing("--page", "3") == ([], "There is no page 3. The last is 2.\n")
    assert await listing("--all") == (NEWEST, "")
    names, said = await listing("--failed", "--limit", "2", "--page", "2")
    assert (names, said[:7]) == (["m17", "m15"], "7 more.")
    assert "--all has no pages" in (await listing("--all", "--page", "2", status=2))[1]


async def test_a_program_gets_them_all_oldest_first_unless_it_asks_for_a_page(listing):
    assert await listing("--json") == (NAMES, "")
    assert await listing("--json", "--failed") == (NAMES[1::2], "")
    assert (await listing("--json", "--limit", "2"))[0] == NEWEST[:2]
