import asyncio
import gc

import pytest
from structlog.testing import capture_logs
from typer.testing import CliRunner

from modelyard.cli import app
from modelyard.errors import ModelyardError
from tests.gateway.harness import Site


@pytest.fixture
async def command(yard):
    """Runs a command in this process, on a bus where requests are applied and nothing is built."""
    await Site(yard).start_intake()
    environment = {"MODELYARD_NATS_URL": yard.settings.nats_url.get_secret_value()}

    async def run(*words, status=0):
        result = await asyncio.to_thread(CliRunner().invoke, app, words, env=environment)
        if isinstance(result.exception, ModelyardError):
            raise result.exception
        assert result.exit_code == status, (result.output, result.exception)
        return result

    with capture_logs():  # or the services' lines would land in the command's stdout
        yield run
    gc.enable()  # `list` counts on its process ending
