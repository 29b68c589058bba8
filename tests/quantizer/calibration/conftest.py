import pytest

from modelyard.services.quantizer.calibration import walk


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    """As many tokens, in an eighth of the steps."""
    monkeypatch.setattr(walk, "_WRITTEN_TOKENS", 16)
