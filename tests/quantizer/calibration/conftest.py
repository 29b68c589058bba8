import pytest

from modelyard.services.quantizer.calibration import walk


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    """A ninth of the tokens, in a quarter of the steps."""
    monkeypatch.setattr(walk, "_FEWEST_TOKENS", 1536)
    monkeypatch.setattr(walk, "_WRITTEN_TOKENS", 16)
