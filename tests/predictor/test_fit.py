import gc
import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from modelyard.errors import PermanentError
from modelyard.services.predictor import devices
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.models import loading
from modelyard.services.predictor.models.native import Layout
from modelyard.services.predictor.options import Options
from modelyard.services.quantizer.headers import write_header
from tests.predictor.harness import Stepper, load, quantize, some_tokens, start
from tests.tiny_models import build_model

GIB = 2**30
NEMO = {
    "model_type": "mistral",
    "hidden_act": "silu",
    "sliding_window": None,
    "vocab_size": 131072,
    "max_position_embeddings": 1024000,
    "num_hidden_layers": 40,
    "hidden_size": 5120,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
NEMO_TOKEN_BYTES = 2 * 2 * 40 * 8 * 128


@pytest.fixture(scope="module")
def nemo(tmp_path_factory):
    """An fp8 artifact in Mistral Nemo's shapes, whose weights are a hole in a sparse file."""
    folder = tmp_path_factory.mktemp("nemo")
    layer = {"q": (4096, 5120), "k": (1024, 5120), "v": (1024, 5120), "o": (5120, 4096)}
    layer |= {"gate": (14336, 5120), "up": (14336, 5120), "down": (5120, 14336)}
    tensors = [(f"{n}.weight", "BF16", (131072, 5120)) for n in ("model.embed_tokens", "lm_head")]
    for number in range(40):
        for name, shape in layer.items():
            weight = f"model.layers.{number}.{name}_proj.weight"
            tensors += [(weight, "F8_E4M3", shape), (f"{weight}_scale", "BF16", (shape[0], 1))]
    header, _, size = write_header(tensors)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(size)
    (folder / "config.json").write_text(json.dumps(NEMO))
    return Checkpoint(folder)


@pytest.fixture
def gpu(monkeypatch):
    """Fakes what torch says of an 80 GiB GPU. Nothing can be computed on it."""
    fake = SimpleNamespace(free=79 * GIB, has_bfloat16=True, fraction=None)
    for name, answer in {
        "is_available": lambda: True,
        "is_bf16_supported": lambda including_emulation: fake.has_bfloat16,
        "mem_get_info": lambda device=None: (fake.free, 80 * GIB),
        "set_per_process_memory_fraction": lambda fraction: setattr(fake, "fraction", fraction),
    }.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    return fake


def fit_of(checkpoint, **options):
    options = Options(checkpoint.folder, **options)
    layout = Layout.of(checkpoint.config)
    needs = layout.needs(checkpoint, options.max_model_len or layout.context)
    return loading.fit_model(checkpoint, needs, options)


@pytest.mark.parametrize(
    ("free", "has_bfloat16", "way", "weights"),
    [
        (79, True, "fast weights, bfloat16", 24.5e9),
        (23, True, "stored weights, bfloat16", 13.6e9),
        (79, False, "fast weights, float32", 49e9),
        (40, False, "stored weights, float32", 13.6e9),
    ],
)
def test_auto_takes_the_fastest_way_that_fits_the_gpu(nemo, gpu, free, has_bfloat16, way, weights):
    gpu.free, gpu.has_bfloat16 = free * GIB, has_bfloat16
    fit = fit_of(nemo, max_model_len=2048)
    assert f"on cuda with {way}" in str(fit)
    assert fit.weights == pytest.approx(weights, rel=0.005)
    assert gpu.free - 2 * GIB < fit.weights + fit.caches + fit.prefixes < gpu.free


def test_a_model_too_large_for_the_gpu_fails_with_the_sizes_and_stays_off_the_cpu(llama, gpu):
    gpu.free = 2_000_000
    sizes = r"does not fit\. It needs 0\.\d+ GB of cuda memory .* has 0\.002 GB.* --device cpu"
    with pytest.raises(PermanentError, match=sizes):
        load(llama, device="auto")
    assert load(llama, device="cpu").device.type == "cpu"


def test_fast_is_not_swapped_for_stored_when_it_was_asked_for(nemo, gpu):
    gpu.free = 23 * GIB
    with pytest.raises(PermanentError, match=r"24\.\d+ GB of fast weights.* --weights stored"):
        fit_of(nemo, weights="fast")


def test_cuda_without_a_gpu_is_refused(llama, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(PermanentError, match="torch sees no GPU"):
        load(llama, device="cuda")


@pytest.mark.parametrize("context", [1088, 32768])
@pytest.mark.parametrize("is_stored", [False, True])
def test_the_least_memory_that_the_deployer_gives_holds_two_sequences(
    nemo, gpu, is_stored, context
):
    weights = (nemo.folder / "model.safetensors").stat().st_size
    cache = 2 * context * NEMO_TOKEN_BYTES
    limit = (weights if is_stored else 2 * nemo.parameters) + cache + 2 * GIB
    fit = fit_of(nemo, memory_bytes=limit, max_model_len=context)
    assert (fit.way.is_stored, fit.context) == (is_stored, context)
    assert fit.caches >= cache
    assert fit.weights + fit.caches + fit.prefixes < gpu.fraction * 80 * GIB < limit


def test_a_limit_above_the_free_memory_does_not_count(nemo, gpu):
    gpu.free = 20 * GIB
    assert fit_of(nemo, memory_bytes=70 * GIB).way.is_stored


def test_the_model_s_own_context_is_cut_aloud_but_one_that_was_asked_for_is_not(nemo, gpu):
    fit = fit_of(nemo)
    assert f"up to {fit.caches // NEMO_TOKEN_BYTES} tokens (the most that fits)" in str(fit)
    with pytest.raises(PermanentError, match=r"does not fit.* lower --max-model-len"):
        fit_of(nemo, max_model_len=1_000_000)


def test_samples_take_turns_within_a_limit_and_say_the_same(llama):
    options = {"max_model_len": 200, "weights": "stored"}
    roomy = Stepper(llama, memory_bytes=GIB, **options)
    fit = load(llama, memory_bytes=GIB, **options).fit
    limit = GIB - fit.caches - 2 * fit.prefixes + 3 * 200 * 1024
    tight = Stepper(llama, memory_bytes=limit, **options)
    prompt, fields = some_tokens(40), {"n": 16, "seed": 1, "max_tokens": 60, "stream": False}
    call = tight.complete(prompt, **fields)
    assert (call.jobs[0].n, call.jobs[0].reused) == (7, 0)
    assert call.tokens == roomy.complete(prompt, **fields).tokens


def test_a_step_reads_less_of_a_long_prompt_so_that_its_mask_stays_small(llama, monkeypatch):
    monkeypatch.setattr("modelyard.services.predictor.fit._MASK_BYTES", 32 * 10 * 200)
    stepper = Stepper(llama)
    call = stepper.submit(some_tokens(200), max_tokens=1)
    for _ in range(20):
        assert not call.deltas
        stepper.engine.step()
    assert call.deltas


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if issubclass(type(t), torch.Tensor)]
    storages = [t.untyped_storage() for t in tensors if t.is_cpu and not t.is_mkldnn]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [("llama", "w4a16"), ("gemma2", "fp8"), ("mixtral", "w4a16"), ("bloom", "w8a8")],
)
async def test_weights_take_the_memory_that_was_reckoned(
    architecture, scheme, tmp_path, monkeypatch
):
    artifact = await quantize(build_model(tmp_path / "source", architecture), scheme, tmp_path)
    on_disk = sum(t.nbytes for f in artifact.glob("*.safetensors") for t in load_file(f).values())
    monkeypatch.setattr(devices, "compute_type", lambda _: torch.bfloat16)
    models = []
    for weights, size in (("stored", on_disk), ("fast", 2 * Checkpoint(artifact).parameters)):
        before = live_bytes()
        models.append(load(artifact, weights=weights))
        assert live_bytes() - before == pytest.approx(size, rel=0.03)
        assert models[-1].fit.weights == pytest.approx(size, rel=0.03)


def test_experts_that_cannot_stay_as_stored_are_counted_and_named(tmp_path):
    folder = build_model(tmp_path, "gpt_oss", num_local_experts=8, head_dim=32)
    fit = load(folder, weights="stored").fit
    assert fit.widened == pytest.approx(4 * 2 * 8 * 3 * 128 * 256, rel=0.02)
    assert fit.weights > fit.widened
    assert "(0.006 GB of it widened anyway)" in str(fit)


def test_the_log_names_device_and_way_or_says_what_does_not_fit(llama):
    with start(llama, "--device", "cpu", "--weights", "stored") as predictor:
        assert predictor.ready().complete(prompt="Hi", max_tokens=2)["choices"]
        assert "on cpu with stored weights, float32 arithmetic" in predictor.log.read_text()
    with start(llama, "--device", "cpu", "--memory-bytes", "1000000") as predictor:
        status, sentence = predictor.ending()
    assert status == 1
    assert re.search(r"does not fit\. It needs 0\.\d+ GB .* has 0\.001 GB", sentence)
