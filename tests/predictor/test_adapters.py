import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from modelyard.errors import PermanentError
from modelyard.services.predictor import devices
from modelyard.services.predictor.adapters.files import CONFIG, WEIGHTS, AdapterFiles
from modelyard.services.predictor.adapters.mix import Mix
from modelyard.services.predictor.protocol import RequestError
from modelyard.services.quantizer.adapter_artifact import AdapterPlan, build_adapter_artifact
from modelyard.services.quantizer.plan import make_plan
from modelyard.serving.adapter_support import ARCHITECTURES
from modelyard.stores.folder import FolderStore
from tests.predictor.harness import (
    DEVICES,
    Stepper,
    edit_json,
    load,
    plain_model,
    quantize,
    some_tokens,
)
from tests.predictor.test_models import CASES, assert_matches_a_plain_pass
from tests.tiny_models import build_adapter, build_model, build_seeing_model

EACH_PASS = ["llama", "gemma2", "cohere2-window"]
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def attach(model, folder):
    files = AdapterFiles(folder, model.targets, 16)
    adapter = model.arena.claim(files.form)
    files.read_into(model.arena.factors(adapter))
    return adapter


class Attached:
    """A model whose every request is for one adapter."""

    def __init__(self, base, lora, **options):
        model = load(base, adapters=lora.parent, **options)
        adapter = attach(model, lora)
        self.forward, self.close = model.forward, model.close
        self.open = lambda *request: model.open(*request, adapter)


def build_case(case, folder):
    architecture, settings, _ = CASES[case]
    return build_model(folder / "base", architecture, **settings)


def made_by_peft(base, folder, **settings):
    """Save a random adapter, and return peft's model of it."""
    torch.manual_seed(0)
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | settings
    model = peft.get_peft_model(plain_model(base), peft.LoraConfig(**settings))
    model.save_pretrained(folder, save_embedding_layers=False)  # "auto" would ask the Hub
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama-biased", {}),
        ("llama", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1], "r": 3}),
        ("qwen3", {"use_rslora": True}),
        ("phi3-partial", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("mixtral", {"target_modules": ["q_proj", "o_proj"]}),
    ],
)
def test_logits_equal_peft_s_on_the_same_base(case, settings, tmp_path):
    base, lora = build_case(case, tmp_path), tmp_path / "lora"
    reference = made_by_peft(base, lora, **settings)
    for weights in ("fast", "stored"):
        assert_matches_a_plain_pass(Attached(base, lora, weights=weights), reference)


@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES["predictor"]))
async def test_each_listed_architecture_s_two_artifacts_give_peft_s_logits(architecture, tmp_path):
    lora, settings = tmp_path / "lora", {}
    if architecture == "Gemma3ForConditionalGeneration":
        source = build_seeing_model(tmp_path / "base", "gemma3", "gemma3_text")
        settings = {"target_modules": r".*language_model.*_proj"}
    else:
        names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        case = next(case for case, (kind, _, _) in CASES.items() if names[kind] == architecture)
        source = build_case(case, tmp_path)
    base = await quantize(source, "w8a8", tmp_path)
    reference = made_by_peft(base, lora, **settings)
    edit_json(lora / CONFIG, base_model_name_or_path=str(source))
    plan = await AdapterPlan.of(await make_plan(str(lora), revision=None, scheme="w8a8"), "base")
    await build_adapter_artifact(plan, FolderStore(tmp_path), "attached")
    for weights in ("fast", "stored"):
        model = Attached(base, tmp_path / "attached", weights=weights)
        assert_matches_a_plain_pass(model, reference)


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
async def test_logits_equal_peft_s_on_a_quantized_base(scheme, llama, tmp_path):
    base, lora = await quantize(llama, scheme, tmp_path), tmp_path / "lora"
    reference = made_by_peft(base, lora)
    for weights in ("fast", "stored"):
        assert_matches_a_plain_pass(Attached(base, lora, weights=weights), reference)


def test_a_layer_whose_weight_the_model_reads_itself_is_adapted_too(tmp_path):
    base, lora = build_case("mamba", tmp_path), tmp_path / "lora"
    merged = made_by_peft(base, lora, target_modules=["dt_proj", "in_proj"]).merge_and_unload()
    for weights in ("fast", "stored"):
        assert_matches_a_plain_pass(Attached(base, lora, weights=weights), merged)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", EACH_PASS)
def test_a_gpu_s_arithmetic_gives_the_same_answers(case, device, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "compute_type", lambda _: torch.bfloat16)
    base, lora = build_case(case, tmp_path), tmp_path / "lora"
    reference = made_by_peft(base, lora)
    for weights in ("fast", "stored"):
        model = Attached(base, lora, device=device, weights=weights)
        assert_matches_a_plain_pass(model, reference, rounding=0.06)


@pytest.mark.parametrize("case", EACH_PASS)
def test_a_mixed_batch_gives_each_request_what_it_gets_alone(case, tmp_path):
    base = build_case(case, tmp_path)
    stepper = Stepper(base, adapters=tmp_path, prefix_cache_mb=0, device="cpu")
    kinds = [{}, {}, {}, {"rank": 2}, {"targets": ["v_proj"]}]
    a, b, c, narrow, partial = (
        attach(stepper.model, build_adapter(tmp_path / str(seed), base, seed=seed, **kind))
        for seed, kind in enumerate(kinds)
    )
    asked = [(c, 2), (None, 1), (a, 1), (partial, 1), (b, 2), (narrow, 2), (a, 1)]

    def submit(number):
        adapter, n = asked[number]
        fields = {"n": n, "seed": 0, "logprobs": 0, "max_tokens": 6 + number}
        return stepper.submit(some_tokens(50), adapter, **fields)

    together = [submit(number) for number in range(len(asked))]
    stepper.finish()
    for number, mixed in enumerate(together):
        alone = submit(number)
        stepper.finish()
        assert mixed.tokens == alone.tokens
        for one, other in zip(mixed.choices, alone.choices, strict=True):
            scores = other["logprobs"]["token_logprobs"]
            assert one["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-4)
    starts = [call.choices[0]["logprobs"]["token_logprobs"][:6] for call in together[:-1]]
    assert torch.pdist(torch.tensor(starts)).min() > 0.01, "the adapters should differ"


def test_neighbours_of_one_form_share_their_products(llama, tmp_path):
    model = load(llama, adapters=tmp_path)
    adapters = [attach(model, build_adapter(tmp_path / name, llama)) for name in "abc"]
    mix = Mix(model.arena, [(None, 5), *((adapter, 2) for adapter in adapters)])
    assert [[rows for rows, _ in runs] for runs in mix.sites.values()] == [[slice(5, 11)]] * 8


@pytest.mark.parametrize("case", ["llama", "cohere2-window"])
def test_a_prefix_is_reused_only_by_the_weights_that_made_it(case, tmp_path):
    base = build_case(case, tmp_path)
    stepper = Stepper(base, adapters=tmp_path)
    users = [None, *(attach(stepper.model, build_adapter(tmp_path / n, base)) for n in "ab")]

    def reused(prompt):
        calls = [stepper.complete(prompt, adapter=user, max_tokens=1) for user in users]
        return [call.jobs[0].reused for call in calls]

    assert reused(some_tokens(30)) == [0, 0, 0]
    assert reused([*some_tokens(30), 5]) == [30, 30, 30]


def configured(**changes):
    return lambda folder: edit_json(folder / CONFIG, **changes)


def holding(changes):
    def change(folder):
        tensors = load_file(folder / WEIGHTS) | changes
        save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / WEIGHTS)

    return change


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


@pytest.fixture(scope="module")
def roomy(llama, tmp_path_factory):
    return load(llama, adapters=tmp_path_factory.mktemp("adapters"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (configured(use_dora=True), "use_dora is true"),
        (configured(bias="all"), 'bias is "all"'),
        (configured(lora_bias=True), "lora_bias"),
        (configured(modules_to_save=["lm_head"]), "modules_to_save"),
        (configured(alpha_pattern={"q_proj": 1}), "alpha_pattern"),
        (configured(init_lora_weights="pissa"), "pissa"),
        (configured(next_year_s_variant={"on": 1}), "next_year_s_variant"),
        (configured(peft_type="IA3"), "IA3"),
        (configured(r=17), "rank is 17.*Raise --max-lora-rank"),
        (configured(r=8), "has the shape"),
        (configured(r="4"), "the r in"),
        (configured(lora_alpha=float("nan")), "lora_alpha"),
        (holding({f"{QUERY}.lora_B.weight": None}), "has no lora_B"),
        (holding({f"{QUERY}.lora_B.weight": torch.zeros(7, 4)}), r"the shape \[7, 4\]"),
        (holding({f"{QUERY}.lora_A.weight": torch.zeros(4, 128, dtype=torch.int8)}), "is I8"),
        (holding({f"{QUERY}.lora_A.weight": torch.full((4, 128), torch.nan)}), "holds NaN"),
        (holding({f"{QUERY}.lora_magnitude_vector": torch.zeros(1)}), "lora_magnitude_vector"),
        (holding({f"{QUERY}x.lora_A.weight": torch.zeros(4, 128)}), "changes .*q_projx"),
        (holding({"base_model.model.lm_head.lora_A.weight": torch.zeros(4, 128)}), "lm_head"),
        (lambda folder: save_file({}, folder / WEIGHTS), "holds no tensors"),
        (lambda folder: (folder / WEIGHTS).unlink(), f"{WEIGHTS} cannot be read"),
        (cut_short(WEIGHTS), f"{WEIGHTS} cannot be read"),
        (cut_short(CONFIG), f"{CONFIG} cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_adapter_that_cannot_be_applied_in_whole_is_refused(
    spoil, words, roomy, llama, tmp_path
):
    spoil(build_adapter(tmp_path / "spoilt", llama))
    with pytest.raises(RequestError, match=f"`spoilt` cannot be served: .*{words}"):
        attach(roomy, tmp_path / "spoilt")


def test_adapters_get_room_for_eight_and_a_model_needs_room_for_one(llama, tmp_path):
    options = {"adapters": tmp_path, "max_lora_rank": 4, "max_model_len": 64, "device": "cpu"}
    one = sum(t.nbytes for t in load_file(build_adapter(tmp_path, llama) / WEIGHTS).values())
    assert load(llama, **options).fit.adapters == 8 * one
    with pytest.raises(PermanentError, match=r"for an adapter.*lower --max-lora-rank"):
        load(llama, **options | {"max_lora_rank": 10**5, "memory_bytes": 10**9})
