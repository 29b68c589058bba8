import pytest
import torch
import transformers

from modelyard.services.predictor import devices
from modelyard.services.predictor.models import Feed
from modelyard.services.predictor.models.hooked import FAMILIES
from tests.predictor.harness import (
    DEVICES,
    Stepper,
    edit_json,
    load,
    plain_greedy,
    plain_model,
    quantize,
    some_tokens,
)
from tests.tiny_models import build_model, save_tokenizer

NATIVE, HOOKED = "native", "ForCausalLM with a shared cache"
COPIED, WHOLE, UNCACHED = "a copied cache", "whole prompts", "no cache"
WINDOW = {"sliding_window": 8}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONG = {"short_factor": [1.0] * 16, "long_factor": [3.0] * 16}
EVERY_EXPERT = {"mixtral": {"num_experts_per_tok": 4}}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "num_key_value_heads": 4,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 8,
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0} | settings}


CASES = {
    "llama": ("llama", {}, NATIVE),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 48}, NATIVE),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}, NATIVE),
    "llama-fp32": ("llama", {"dtype": "float32"}, NATIVE),
    "llama-fp16-shards": ("llama", {"dtype": "float16", "max_shard_size": "300KB"}, NATIVE),
    "llama-3": ("llama", rope("llama3", **LLAMA3), NATIVE),
    "llama-linear": ("llama", rope("linear"), NATIVE),
    "llama-yarn": ("llama", rope("yarn", original_max_position_embeddings=128), HOOKED),
    "mistral-window": ("mistral", WINDOW, NATIVE),
    "mistral-gelu": ("mistral", WINDOW | {"hidden_act": "gelu"}, HOOKED),
    "qwen2": ("qwen2", {}, NATIVE),
    "qwen2-window": ("qwen2", QWEN_WINDOW, HOOKED),
    "qwen3": ("qwen3", {}, NATIVE),
    "qwen3-window": ("qwen3", QWEN_WINDOW, HOOKED),
    "phi3-window": ("phi3", WINDOW, NATIVE),
    "phi3-partial": ("phi3", WINDOW | {"partial_rotary_factor": 0.5}, HOOKED),
    "phi3-longrope": (
        "phi3",
        rope("longrope", **LONG) | {"original_max_position_embeddings": 31},
        COPIED,
    ),
    "gemma": ("gemma", {}, HOOKED),
    "gemma2": ("gemma2", WINDOW | {"attn_logit_softcapping": 2.0}, HOOKED),
    "gemma3": ("gemma3_text", ALTERNATING, HOOKED),
    "mixtral": ("mixtral", WINDOW, HOOKED),
    "olmoe": ("olmoe", {}, HOOKED),
    "qwen2-moe": ("qwen2_moe", QWEN_WINDOW, HOOKED),
    "qwen3-moe": ("qwen3_moe", QWEN_WINDOW, HOOKED),
    "cohere": ("cohere", {}, HOOKED),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "GPT2LMHeadModel with a shared"),
    "gpt-neox": ("gpt_neox", {}, HOOKED),
    "granite": ("granite", {"attention_multiplier": 0.1, "logits_scaling": 2.0}, HOOKED),
    "olmo2": ("olmo2", {}, HOOKED),
    "phi": ("phi", {}, HOOKED),
    "smollm3": ("smollm3", ALTERNATING | {"use_sliding_window": True}, HOOKED),
    "starcoder2": ("starcoder2", WINDOW, HOOKED),
    "bloom-alibi": ("bloom", {}, COPIED),
    "cohere2-window": ("cohere2", ALTERNATING, COPIED),
    "deepseek-latent": ("deepseek_v3", LATENT, COPIED),
    "lfm2-convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}, COPIED),
    "mamba": ("mamba", {}, WHOLE),
    "openai-gpt": ("openai-gpt", {}, UNCACHED),
}


def assert_matches_a_plain_pass(model, plain, rounding=None):
    """Two requests overlap: one forks and loses a sample while the other reads in chunks."""
    first, second = some_tokens(30, seed=1), some_tokens(21, seed=2)

    def check(feeds, *texts):
        expected = torch.stack([plain(torch.tensor([text])).logits[0, -1] for text in texts])
        found = model.forward(feeds).cpu()
        if rounding:
            assert found.dtype == torch.float32
            assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).max() < rounding
        else:
            torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)

    a, b = model.open(first, 3, 16), model.open(second, 1, 16)
    assert not len(model.forward([Feed.prompt(a, 13)]))
    check([Feed.prompt(a, 17), Feed.prompt(b, 5)], first)
    fork = Feed.reply(a, {0: 10, 1: 11, 2: 12})
    check([fork, Feed.prompt(b, 16)], [*first, 10], [*first, 11], [*first, 12], second)
    both = [Feed.reply(b, {0: 20}), Feed.reply(a, {0: 21, 2: 22})]
    check(both, [*second, 20], [*first, 10, 21], [*first, 12, 22])
    for token in range(30, 38):  # until the window has left the prompt behind
        model.forward([Feed.reply(a, {0: token, 2: token + 100})])
    reply = [12, 22, *range(130, 138), 40]
    check([Feed.reply(a, {2: 40})], first + reply)
    model.close(a)

    following = first + reply + some_tokens(5, seed=3)
    c = model.open(following, 1, 4)
    reused = c.filled
    check([Feed.prompt(c, 100)], following)
    return reused


@pytest.mark.parametrize("case", CASES)
def test_batched_and_cached_logits_match_a_plain_pass(case, tmp_path):
    architecture, settings, route = CASES[case]
    folder = build_model(tmp_path, architecture, **settings)
    for weights in ("fast", "stored"):
        model = load(folder, weights=weights)
        assert route in str(model)
        reused = assert_matches_a_plain_pass(model, plain_model(folder))
        assert reused == {COPIED: 30, WHOLE: 0, UNCACHED: 0}.get(route, 41)


def test_every_hooked_family_is_compared():
    hooked = {family for family, _, route in CASES.values() if "shared" in route}
    assert hooked == FAMILIES


@pytest.mark.parametrize("case", ["mistral-window", "gemma2", "qwen3-moe", "cohere2-window"])
def test_greedy_samples_all_equal_generate(case, tmp_path):
    architecture, settings, _ = CASES[case]
    folder, prompt = build_model(tmp_path, architecture, **settings), some_tokens(300)
    call = Stepper(folder).complete(prompt, n=2, temperature=0, max_tokens=20)
    assert call.tokens == [plain_greedy(plain_model(folder), prompt, 20)] * 2


def test_the_text_half_of_a_multimodal_model_is_served(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    text = sizes | ALTERNATING | {"vocab_size": 512, "head_dim": 16, "initializer_range": 0.1}
    vision = sizes | {"num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    for weights in ("fast", "stored"):
        assert_matches_a_plain_pass(load(tmp_path, weights=weights), plain_model(tmp_path))


def test_a_config_from_transformers_4_is_read_natively(own_llama):
    scaling = {"rope_type": "llama3", "factor": 8.0} | LLAMA3
    edit_json(own_llama / "config.json", rope_parameters=None, rope_theta=5e5, rope_scaling=scaling)
    model = load(own_llama)
    assert NATIVE in str(model)
    assert_matches_a_plain_pass(model, plain_model(own_llama))


def test_longrope_shares_its_cache_while_it_stays_short(tmp_path):
    settings = rope("longrope", **LONG) | {"original_max_position_embeddings": 64}
    folder = build_model(tmp_path, "phi3", **settings)
    model = load(folder, max_model_len=64)
    assert HOOKED in str(model)
    assert_matches_a_plain_pass(model, plain_model(folder))


@pytest.fixture(params=DEVICES)
def gpu(request, monkeypatch):
    """A GPU, or a CPU that computes as one does. That leaves CUDA's own kernels unproven."""
    if request.param == "cpu":
        monkeypatch.setattr(devices, "compute_type", lambda _: torch.bfloat16)
    return request.param


@pytest.mark.parametrize("weights", ["fast", "stored"])
@pytest.mark.parametrize(
    "case", ["llama-biased", "qwen3", "gemma2", "gpt2", "mixtral", "cohere2-window", "mamba"]
)
def test_a_gpu_gives_the_same_answers(case, weights, gpu, tmp_path):
    architecture, settings, route = CASES[case]
    # Rounding could send a token to another expert, so each goes to all.
    folder = build_model(tmp_path, architecture, **settings | EVERY_EXPERT.get(case, {}))
    model = load(folder, device=gpu, weights=weights)
    assert model.device.type == gpu
    assert route in str(model)
    assert_matches_a_plain_pass(model, plain_model(folder), rounding=0.06)
    stepper = Stepper(folder, device=gpu, weights=weights, prefix_cache_mb=0)
    fields = {"n": 2, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2}
    assert stepper.complete("Hi", **fields).tokens == stepper.complete("Hi", **fields).tokens


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@pytest.mark.parametrize(
    ("scheme", "products", "rounding"),
    [("fp8", " and fp8 products", 0.25), ("w8a8", " and int8 products", 0.12), ("w4a16", "", 0.06)],
)
async def test_a_gpu_multiplies_stored_weights_in_8_bits_where_the_scheme_says_so(
    architecture, scheme, products, rounding, gpu, tmp_path
):
    if gpu == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    source = build_model(tmp_path / "source", architecture, **EVERY_EXPERT.get(architecture, {}))
    artifact = await quantize(source, scheme, tmp_path)
    model = load(artifact, device=gpu, weights="stored")
    assert str(model.fit.way) == f"stored weights, bfloat16 arithmetic{products}"
    assert_matches_a_plain_pass(model, plain_model(artifact), rounding)
