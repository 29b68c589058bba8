"""Fixtures for every test. Nothing of the user's own set-up reaches a test."""

import asyncio
import os
from pathlib import Path

import pytest
import structlog
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from modelyard.settings import Settings
from modelyard.stack.nats_binary import find_nats_server
from tests.fake_gpus import FakeGpus
from tests.nats_server import NatsServer
from tests.yard import Yard

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
hypothesis_settings.load_profile("seeded")

# With more test processes than cores, torch's idle threads must not spin.
os.environ["GOMP_SPINCOUNT"] = "0"
# The default traceback, which shows every local variable, takes seconds to draw.
structlog.get_config()["processors"][-1] = structlog.dev.ConsoleRenderer(
    exception_formatter=structlog.dev.plain_traceback
)

_KEPT = ("MODELYARD_NATS_SERVER", "MODELYARD_CACHE", "MODELYARD_TEST_")
_SLOW_FILES = (
    "test_guides.py",
    "test_short_run.py",
    "test_local_stack.py",
    "test_remote.py",
    "test_upgrade.py",
    "test_real_stack.py",
    "test_real_size.py",
    "test_installed.py",
    "test_openai_behaviour.py",
    "test_damage.py",
)


def pytest_collection_modifyitems(items):
    """Slow files go first, so that no worker is left with one when the others are done."""
    items.sort(key=lambda item: item.path.name not in _SLOW_FILES)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("MODELYARD_", "KUBERNETES_")) and not name.startswith(_KEPT):
                patch.delenv(name)
        patch.setenv("MODELYARD_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("MODELYARD_ENGINE", "predictor")
        patch.setenv("MODELYARD_EVALUATIONS", "[]")  # a test that is about them turns them on
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("KUBECONFIG", os.devnull)
        yield


@pytest.fixture(scope="session")
def nats_program(_isolated) -> Path:
    settings = Settings()
    return asyncio.run(find_nats_server(settings.nats_server, settings.cache))


@pytest.fixture
def nats_server(nats_program, tmp_path):
    with NatsServer(nats_program, tmp_path / "nats") as server:
        yield server


@pytest.fixture
async def yard(nats_server, tmp_path):
    async with Yard(nats_server.url, tmp_path / "home") as yard:
        yield yard


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    return FakeGpus(tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory) -> Path:
    """A real checkpoint, small enough to deploy in seconds. Copy it before changing it."""
    from tests.tiny_models import build_model

    return build_model(tmp_path_factory.mktemp("models") / "tiny-llama")
