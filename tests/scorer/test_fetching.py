"""What the scorer makes of the Hub's passing refusals."""

import httpx2
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import hf_raise_for_status

from modelyard.errors import BusyError, PermanentError, TemporaryError
from modelyard.services.scorer import fetching

HUB, CDN = "http://127.0.0.1:1", "http://127.0.0.1:2"


@pytest.mark.parametrize(
    ("origin", "status", "kind"),
    [(HUB, 403, PermanentError), (CDN, 403, TemporaryError), (HUB, 429, BusyError)],
)
def test_only_the_hubs_own_refusal_is_final(monkeypatch, origin, status, kind):
    def refused(*_):
        request = httpx2.Request("GET", f"{origin}/model.safetensors")
        hf_raise_for_status(httpx2.Response(status, request=request))

    monkeypatch.setattr(constants, "ENDPOINT", HUB)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(fetching, "_download", refused)
    with pytest.raises(kind):
        fetching.fetch("org/reward", trusted=False)
