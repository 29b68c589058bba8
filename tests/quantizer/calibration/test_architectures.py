import pytest
import torch

from modelyard.errors import PermanentError
from modelyard.services.predictor.models import hooked
from modelyard.services.quantizer.attaching import _adapter_obstacle
from modelyard.services.quantizer.calibration import attention, families, products, writing
from modelyard.services.quantizer.calibration.walk import Walk
from tests.predictor.harness import Stepper, plain_greedy, plain_model, some_tokens
from tests.quantizer.calibration.calibrated import SMALL, build, calibrate, kl, planned
from tests.quantizer.checkpoints import distance, edited_tensors, load, quantize, tensors_of
from tests.tiny_models import build_adapter, build_model, build_seeing_model

WINDOW = {"sliding_window": 8}
QWEN_WINDOW = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
ALTERNATING = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": WINDOW | {"dtype": "float16"},
    "phi3": WINDOW | {"dtype": "float32"},
    "qwen2": QWEN_WINDOW,
    "gemma2": WINDOW | {"attn_logit_softcapping": 2.0},
    "gemma3_text": ALTERNATING,
    "mixtral": WINDOW,
    "olmoe": {"clip_qkv": 0.5},
    "qwen2_moe": QWEN_WINDOW | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
    "qwen3_moe": QWEN_WINDOW | {"moe_intermediate_size": 64},
    "granite": {"attention_multiplier": 0.1, "logits_scaling": 2.0, "residual_multiplier": 0.5},
    "smollm3": ALTERNATING | {"use_sliding_window": True},
    "starcoder2": WINDOW,
}


@pytest.fixture(scope="module", params=sorted(families.FAMILIES))
def family(request, tmp_path_factory):
    name = request.param
    return build_model(tmp_path_factory.mktemp(name), name, **SMALL | SETTINGS.get(name, {}))


def test_every_family_with_a_shared_cache_and_weights_to_quantize_is_calibrated():
    assert {"gpt2"} == hooked.FAMILIES - families.FAMILIES


async def test_a_streamed_model_writes_what_the_whole_model_would(family, tmp_path, monkeypatch):
    # In bfloat16, a router's near tie may go to another expert.
    monkeypatch.setattr(products, "_HAS_BFLOAT16", False)
    monkeypatch.setattr(attention, "_CACHED", torch.float32)
    monkeypatch.setattr(attention, "_GROWTH", 4)
    plan, seen = await planned(family), []
    sample = writing.sample
    monkeypatch.setattr(writing, "sample", lambda *given: seen.append(given[0]) or sample(*given))
    walk = Walk(plan, "cpu")
    walk.open(plan.weights)
    with torch.inference_mode():
        chances, openings = torch.linspace(0.1, 0.9, 28).view(2, 14), iter([[7], [9]])
        tokens = writing.write(walk.model, openings, (), chances, tmp_path, lambda *_: None)
    expected = plain_model(family)(tokens).logits[:, :-1]
    assert (torch.stack(seen, dim=1) - expected).norm() < 1e-4 * expected.norm()


async def test_calibration_beats_plain_rounding_and_loads_in_transformers(family, tmp_path):
    manifest = await calibrate(family, tmp_path / "calibrated")
    plain = await quantize(family, tmp_path / "plain", "w4a16")
    assert manifest.calibration
    assert manifest.relative_errors.keys() == plain.relative_errors.keys()
    assert kl(family, tmp_path / "calibrated") < 0.95 * kl(family, tmp_path / "plain")
    ours, theirs = (tensors_of(tmp_path / name) for name in ("calibrated", "plain"))
    assert {n: (t.dtype, t.shape) for n, t in ours.items()} == {
        n: (t.dtype, t.shape) for n, t in theirs.items()
    }
    load(tmp_path / "calibrated")


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3", "cohere", "gpt_neox", "qwen2_moe"])
async def test_smoothing_changes_the_norms_and_not_what_the_model_computes(name, tmp_path, out):
    model = build_model(tmp_path / name, name, **SMALL | SETTINGS.get(name, {}))
    await calibrate(model, out, "w8a8")
    before, after = tensors_of(model), tensors_of(out)
    norm = next(name for name in before if name.endswith("1.input_layernorm.weight"))
    assert not torch.equal(before[norm], after[norm])
    assert kl(model, out) < 0.003


async def test_smoothing_rescues_eight_bit_activations_from_outliers(model, tmp_path):
    with edited_tensors(model) as tensors:
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[::32] *= 32
            elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                tensor[:, ::32] /= 32
    plain = await quantize(model, tmp_path / "plain", verify=True)
    smoothed = await build(await planned(model, "w8a8"), tmp_path / "smoothed", verify=True)
    assert smoothed.fidelity.kl < 0.1 * plain.fidelity.kl
    assert distance(load(tmp_path / "smoothed"), load(model)) < 0.1


async def test_inputs_that_cannot_be_smoothed_are_noted(tmp_path, out):
    manifest = await calibrate(build_model(tmp_path / "phi", "phi", **SMALL), out, "w8a8")
    [note] = manifest.notes
    assert "Did not smooth the inputs of 2 matrices, such as model.layers.0.mlp.fc2.weight" in note


async def test_an_expert_that_no_token_reaches_is_rounded_plainly_and_noted(tmp_path, out):
    model = build_model(tmp_path / "model", "mixtral", **SMALL | {"num_experts_per_tok": 1})
    with edited_tensors(model) as tensors:
        router = tensors["model.layers.1.block_sparse_moe.gate.weight"]
        router[1], router[3] = -router[0], 0  # one of the first two always beats the last
    manifest = await calibrate(model, out)
    await quantize(model, tmp_path / "plain", "w4a16")
    ours, plain = tensors_of(out), tensors_of(tmp_path / "plain")
    same = {name for name in ours if "_packed" in name and torch.equal(ours[name], plain[name])}
    starved = "model.layers.1.block_sparse_moe.experts.3"
    assert same >= {f"{starved}.w{number}.weight_packed" for number in (1, 2, 3)}
    assert len(same) <= 6  # of 32
    assert f"Rounded {len(same)} matrices plainly, such as model.layers." in manifest.notes[-1]


async def test_the_decoder_of_a_model_that_keeps_its_tower_is_calibrated(tmp_path, out):
    model = build_seeing_model(tmp_path / "model", "gemma3", "gemma3_text", **SMALL)
    assert (await calibrate(model, out)).calibration
    await quantize(model, tmp_path / "plain", "w4a16")
    assert kl(model, out) < kl(model, tmp_path / "plain")


async def test_what_lies_outside_the_layers_is_kept_when_only_some_of_it_is_merged(tmp_path, out):
    model = build_model(tmp_path / "model", tie_word_embeddings=False, **SMALL)
    adapter = build_adapter(tmp_path / "adapter", model, targets=["q_proj", "lm_head"])
    await calibrate(adapter, out)
    await quantize(adapter, tmp_path / "plain", "w4a16")
    ours, plain = tensors_of(out), tensors_of(tmp_path / "plain")
    outside = [name for name in plain if ".layers." not in name]
    assert [torch.equal(ours[name], plain[name]) for name in outside] == [True] * 3


async def test_a_model_too_large_for_the_machine_is_refused_at_once(model, out, monkeypatch):
    monkeypatch.setattr(Walk, "memory_bytes", lambda _: 10**15)
    with pytest.raises(PermanentError, match="about 1000000 GB of memory"):
        await calibrate(model, out)


async def test_an_unknown_architecture_is_rounded_plainly_and_says_so(tiny, tmp_path, out):
    manifest = await calibrate(model := tiny("cohere2"), out)
    plain = await quantize(model, tmp_path / "plain", "w4a16")
    assert (manifest.files, manifest.digest) == (plain.files, plain.digest)
    assert manifest.calibration is None
    assert "Not calibrated, since calibration does not know the architecture" in manifest.notes[-1]


@pytest.mark.parametrize("scheme", ["w4a16", "w8a8"])
async def test_the_predictor_serves_a_calibrated_artifact(model, out, scheme):
    await calibrate(model, out, scheme)
    prompt = some_tokens(20)
    call = Stepper(out).complete(prompt, temperature=0, max_tokens=10)
    assert call.tokens == [plain_greedy(plain_model(out), prompt, 10)]


async def test_an_adapter_is_not_attached_to_a_base_that_smoothing_has_rescaled(model, tmp_path):
    adapter = build_adapter(tmp_path / "adapter", model)
    assert "rescales the inputs" in _adapter_obstacle(await planned(adapter, "w8a8")).reason
    assert _adapter_obstacle(await planned(adapter, "w4a16")) is None
    await calibrate(model, tmp_path / "base")
    before, after = tensors_of(model), tensors_of(tmp_path / "base")
    assert all(torch.equal(before[name], after[name]) for name in before if "norm" in name)
