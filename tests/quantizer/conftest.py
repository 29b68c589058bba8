"""Checkpoints to edit, and a Hub to publish them on."""

import functools

import pytest
from huggingface_hub import constants

from modelyard.services.quantizer import hub as hub_source
from tests.hub_standin import HubStandin
from tests.quantizer.checkpoints import copy_of, train
from tests.tiny_models import build_model


@pytest.fixture
def model(tiny_llama, tmp_path):
    """A tiny Llama that the test may change."""
    return copy_of(tiny_llama, tmp_path / "model")


@pytest.fixture
def adapter(model, tmp_path):
    """A LoRA on every layer of `model`."""
    train(model, tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.fixture
def sharded(tmp_path):
    """The same Llama in eight or so shards."""
    return build_model(tmp_path / "sharded", max_shard_size="120KB")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store" / "artifact"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A shared checkpoint of the named architecture."""
    return functools.cache(lambda name: build_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in at HF_ENDPOINT, with an empty Hugging Face cache and no token."""
    with HubStandin() as standin:
        monkeypatch.setenv("HF_ENDPOINT", standin.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_source, "FIRST_PAUSE_SECONDS", 0.001)
        monkeypatch.setattr(hub_source, "_remembered", {})
        yield standin
