import pytest


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """The stored submissions name repos, about which a quantizer would ask the Hub."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
