import pytest
from peft.utils.other import get_pattern_key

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


def test_a_pattern_on_which_backtracking_never_ends_is_matched():
    assert AlphaPatterns({"(.*)*(.*)*x": 1}).of("model.layers.0." * 20, 8) == 8
