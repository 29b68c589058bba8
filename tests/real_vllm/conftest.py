"""Fixtures for the tests on the real vLLM, which `make test-vllm` sets up and runs."""

import asyncio
import os
from pathlib import Path

import pytest

from tests.predictor.harness import quantize
from tests.real_vllm.servers import COMMAND, VENV, start_vllm
from tests.tiny_models import build_model


def pytest_collection_modifyitems(items):
    """A test may start vLLM several times, and the first start of all takes minutes."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session", autouse=True)
def vllm_command(_isolated):
    """Puts the real `vllm` first on PATH, for modelyard to find."""
    assert (VENV / "installed").exists(), "vLLM is not set up. Run `make install-vllm`."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(COMMAND.parent), prepend=os.pathsep)
        yield COMMAND


@pytest.fixture(scope="session")
def artifact(tmp_path_factory):
    """A tiny Llama in the default scheme, as the quantizer writes it."""
    folder = tmp_path_factory.mktemp("artifact")
    return asyncio.run(quantize(build_model(folder / "source"), "w8a8", folder / "store"))


@pytest.fixture(scope="session")
def vllm(artifact):
    """One vLLM that serves `artifact`, shared by the tests that leave it running."""
    with start_vllm(artifact) as server:
        yield server
