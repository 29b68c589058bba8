import pytest
from peft.utils.other import get_pattern_key

from modelyard.errors import PermanentError
from modelyard.services.quantizer.alphas import AlphaPatterns

MODULES = [f"model.layers.{n}.{part}" for n in (1, 11) for part in ("mlp.up_proj", "attn.q_proj")]
KEYS = ["proj", "^up_proj", r"1\.mlp\.up_proj", "^model.layers.1.attn.q_proj", r"\d+\.attn.*"]


@pytest.mark.parametrize("others", [0, 300])
@pytest.mark.parametrize("order", [1, -1])
def test_the_alpha_is_the_one_that_peft_takes(order, others):
    keys = [*KEYS[::order], *(f"layers.{n}.other" for n in range(others))]
    alphas = {key: place for place, key in enumerate(keys)}
    patterns = AlphaPatterns(alphas)
    found = [patterns.of(module, "usual") for module in MODULES]
    assert found == [alphas.get(get_pattern_key(keys, module), "usual") for module in MODULES]
    assert len(set(found)) >= 3


@pytest.mark.parametrize("key", [r"(?!.*\.11\.).*q_proj", r"(\d)\3\.mlp.*", r"\d{,1}\.attn.*\Z"])
def test_all_of_pythons_syntax_is_matched_as_by_peft(key):
    patterns = AlphaPatterns({key: 1})
    found = [patterns.of(module, 0) for module in MODULES]
    assert found == [get_pattern_key([key], module) == key for module in MODULES]
    assert any(found)


@pytest.mark.parametrize(
    ("key", "cause"), [("(.*)*(.*)*x", "takes over 1 s"), ("[q_proj", "unterminated character set")]
)
def test_a_pattern_that_is_wrong_or_never_ends_is_refused(key, cause, monkeypatch):
    monkeypatch.setattr("modelyard.services.quantizer.alphas.CPU_SECONDS", 1)
    with pytest.raises(PermanentError, match=f"alpha_pattern .* {cause}"):
        AlphaPatterns({key: 1}).of("model.layers.0." * 20, 8)
