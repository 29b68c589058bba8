"""A LoRA is attached to its base's artifact where it can be, and else merged, with the reason."""

import asyncio
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from modelyard.errors import PermanentError
from modelyard.inference.tokenizer import TOKENIZER_FILES
from modelyard.schemas.events import AdapterUse
from modelyard.services.quantizer.adapter_artifact import AdapterPlan, build_adapter_artifact
from modelyard.services.quantizer.attaching import _settled
from modelyard.serving.adapter_support import engine_obstacle
from modelyard.settings import Settings
from modelyard.stores.folder import FolderStore
from tests.quantizer.checkpoints import (
    assert_same_tensors,
    distance,
    edit_json,
    edited_tensors,
    json_of,
    load,
    plan_for,
    tensors_of,
    train,
)
from tests.records import failure
from tests.stores.s3_server import running_s3
from tests.tiny_models import TURN_END, build_adapter, build_model, save_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"


@pytest.fixture
def lora(model, tmp_path):
    return build_adapter(tmp_path / "lora", model)


@pytest.fixture
async def routed(yard):
    """A yard with a quantizer, in which a gateway has run."""
    await yard.state.router.announce("http://127.0.0.1:9")
    await yard.start_all("quantizer", "deleter")
    return yard


async def quantized(yard, record):
    return await yard.until(record.submission_id, lambda record: record.stage != "quantize")


async def submit(yard, model, **fields):
    return await quantized(yard, await yard.client.submit(model, **fields))


async def redeploy(yard, record):
    return await quantized(yard, await yard.client.redeploy(record.submission_id))


def folder_of(artifact):
    return Path(artifact.uri.removeprefix("file://"))


async def attach(adapter, out):
    plan = await AdapterPlan.of(await plan_for(adapter), "base")
    return await build_adapter_artifact(plan, FolderStore(out.parent), out.name)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"use_rslora": True, "r": 3}),
        ("llama", {"rank_pattern": {"q_proj": 7}, "alpha_pattern": {"layers.1.mlp.up_proj": 20}}),
        ("llama", {"target_modules": r".*layers\.1\..*[qv]_proj"}),
        ("phi3", {}),
    ],
    ids=str,
)
async def test_the_artifact_has_one_rank_and_alpha_and_behaves_as_the_adapter(
    tmp_path, out, architecture, options
):
    import peft

    base = build_model(tmp_path / "base", architecture, dtype="float32")
    adapted = train(base, tmp_path / "adapter", **options)
    await attach(tmp_path / "adapter", out)
    config = json_of(out / CONFIG)
    assert not {"use_rslora", "rank_pattern", "alpha_pattern"} & config.keys()
    assert {min(tensor.shape) for tensor in tensors_of(out).values()} == {config["r"]}
    assert str(tmp_path) not in (out / CONFIG).read_text()
    assert distance(peft.PeftModel.from_pretrained(load(base), out), adapted) < 1e-5


async def test_a_pickle_on_the_hub_becomes_safetensors_with_the_same_bits(
    lora, model, hub, tmp_path, out
):
    with edited_tensors(lora, WEIGHTS) as tensors:
        tensors |= {name: tensor.bfloat16() for name, tensor in tensors.items()}
    pickled = shutil.copytree(lora, tmp_path / "pickled", ignore=lambda *_: [WEIGHTS])
    by_column = {name: tensor.T.contiguous().T for name, tensor in tensors.items()}
    torch.save(by_column, pickled / "adapter_model.bin")
    edit_json(pickled / CONFIG, base_model_name_or_path="org/base")
    hub.publish("org/base", model)
    hub.publish("org/lora", pickled)
    await attach("org/lora", out)
    assert_same_tensors(out, lora)


async def test_an_adapter_in_its_bases_folder_is_attached_to_the_bare_base(routed, model):
    bare = await submit(routed, model)
    record = await submit(routed, build_adapter(model, model))
    assert record.adapter.base.key == bare.artifact.key


async def test_a_diverged_adapter_is_refused_before_its_base_is_made(routed, lora):
    with edited_tensors(lora, WEIGHTS) as tensors:
        tensors[name := max(tensors)][0, 0] = torch.nan
    record = await submit(routed, lora)
    assert (record.error.code, name in record.error.message) == ("not_finite", True)
    assert not any("base's artifact" in line for line in await routed.log(record.submission_id))


async def test_adapters_and_their_base_share_one_artifact_until_the_last_leaves(
    routed, model, lora, tmp_path
):
    other = build_adapter(tmp_path / "other", model, seed=1, rank=8)
    first, second = await asyncio.gather(submit(routed, lora), submit(routed, other))
    again, whole = await submit(routed, lora), await submit(routed, model)
    assert first.adapter.base.key == second.adapter.base.key == whole.artifact.key
    assert (whole.adapter, whole.artifact.reused) == (None, True)
    assert (first.adapter.how, first.adapter.rank, second.adapter.rank) == ("attached", 4, 8)
    assert (again.artifact.key, again.artifact.reused) == (first.artifact.key, True)
    assert first.artifact.scheme == "w8a8"
    assert first.artifact.bytes < whole.artifact.bytes / 4
    assert len(routed.artifacts()) == 3
    for record in (first, again, whole):
        await routed.client.teardown(record.submission_id, wait=True)
    assert {*routed.artifacts()} == {folder_of(second.artifact), folder_of(second.adapter.base)}
    await routed.client.teardown(second.submission_id, wait=True)
    assert routed.artifacts() == []


async def test_both_artifacts_are_made_and_reused_in_s3(yard, lora, model, hub, tmp_path):
    hub.publish("org/base", model)
    edit_json(lora / CONFIG, base_model_name_or_path="org/base")
    hub.publish("org/lora", lora)
    await yard.state.router.announce("http://127.0.0.1:9")
    (tmp_path / "s3").mkdir()
    with running_s3(tmp_path / "s3") as s3:
        where = s3.settings()
        quantizer = await yard.start("quantizer", **where)
        first, again = await submit(yard, "org/lora"), await submit(yard, "org/lora")
        await quantizer.stop()
        stored = {"/".join(name.split("/")[-2:]) for name in s3.objects(where["s3_bucket"])}
    assert {f"{first.attached.key}/{WEIGHTS}", f"{first.weights.key}/model.safetensors"} <= stored
    assert (again.attached.reused, again.weights.reused) == (True, True)


async def test_the_digest_follows_the_alpha_the_template_and_the_scheme(routed, lora):
    records = [await submit(routed, lora), await submit(routed, lora, scheme="fp8")]
    edit_json(lora / CONFIG, lora_alpha=7)
    records.append(await submit(routed, lora))
    save_tokenizer(lora, chat_template="{{ messages[0].content }}!")
    records.append(await submit(routed, lora))
    assert len({record.attached.digest for record in records}) == 4


async def test_an_attached_adapter_has_the_prompt_files_of_the_merged_one(routed, tmp_path):
    base = build_model(tmp_path / "plain", chat_template=False)
    lora = build_adapter(tmp_path / "lora", base)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token, tokenizer.chat_template = tokenizer.eos_token, "{{ messages[0].content }}"
    tokenizer.save_pretrained(lora)
    attached, merged = await submit(routed, lora), await submit(routed, lora, adapter="merge")
    assert merged.adapter == AdapterUse(how="merged", why="The submission asks for that.")
    assert merged.artifact.digest == (await plan_for(lora)).digest
    assert (attached.model, attached.formatter) == (merged.model, None)
    for name in TOKENIZER_FILES:
        ours, theirs = (folder_of(one) / name for one in (attached.attached, merged.artifact))
        assert ours.read_bytes() == theirs.read_bytes()


def with_a_norm(lora, model):
    with edited_tensors(lora, WEIGHTS) as tensors:
        tensors["base_model.model.model.norm.weight"] = torch.ones(128)


def with_tokenizer(change):
    def edit(lora, model):
        save_tokenizer(lora)
        document = json_of(lora / "tokenizer.json")
        change(document)
        edit_json(lora / "tokenizer.json", **document)

    return edit


def swap_two_tokens(document):
    vocabulary = document["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def with_another_end(lora, model):
    save_tokenizer(lora)
    edit_json(lora / "tokenizer_config.json", eos_token=TURN_END)


def with_more_ends(lora, model):
    (lora / "generation_config.json").write_text('{"eos_token_id": [1, 3]}')


def with_the_only_tokenizer(lora, model):
    save_tokenizer(lora)
    (model / "tokenizer.json").unlink()


def as_a_dora(lora, model):
    train(model, lora, use_dora=True)


def with_a_longer_context(lora, model):
    edit_json(shutil.copy(model / "config.json", lora / "config.json"), max_position_embeddings=999)


def with_more_ends_in_its_config(lora, model):
    edit_json(shutil.copy(model / "config.json", lora / "config.json"), eos_token_id=[2, 198])


def on_a(architecture, **options):
    return lambda lora, model: build_adapter(lora, build_model(model, architecture), **options)


OBSTACLES = {
    "whole tensors, such as model.norm.weight": with_a_norm,
    "lm_head.weight, which is no linear layer": on_a("llama", targets=["lm_head", "q_proj"]),
    "rank is 513": on_a("llama", rank=513, targets=["q_proj"]),
    "in its vocabulary": with_tokenizer(swap_two_tokens),
    "in its special tokens": with_tokenizer(lambda it: it["added_tokens"][2].update(special=False)),
    "in how it splits": with_tokenizer(lambda it: it.update(normalizer={"type": "Lowercase"})),
    "in its end token": with_another_end,
    "other end tokens": with_more_ends,
    "config.json names other end tokens": with_more_ends_in_its_config,
    "no usable tokenizer": with_the_only_tokenizer,
    "DoRA": as_a_dora,
    "another context": with_a_longer_context,
    "mixture of experts": on_a("mixtral", targets=["q_proj"]),
    "StableLmForCausalLM are not known to work": on_a("stablelm"),
}


async def test_what_cannot_be_attached_is_merged_or_refused_with_the_reason(
    routed, tiny_llama, tmp_path
):
    for number, (reason, change) in enumerate(OBSTACLES.items()):
        model = shutil.copytree(tiny_llama, tmp_path / f"model{number}")
        change(lora := build_adapter(tmp_path / f"lora{number}", model), model)
        refused = await submit(routed, lora, adapter="attach")
        assert (refused.error.code, refused.ledger.claims) == ("cannot_attach", ())
        assert reason in refused.error.message
        merged = await submit(routed, lora)
        assert (merged.adapter.how, merged.adapter.base) == ("merged", None)
        assert reason in merged.adapter.why


@pytest.mark.parametrize(
    ("settings", "fields", "reason"),
    [({}, {"alone": True}, "alone"), ({"share_services": False}, {}, "share_services is off")],
)
async def test_what_shares_nothing_is_attached_only_on_request(
    yard, lora, settings, fields, reason
):
    await yard.state.router.announce("http://127.0.0.1:9")
    await yard.start("quantizer", **settings)
    assert reason in (await submit(yard, lora, **fields)).adapter.why
    assert (await submit(yard, lora, adapter="attach", **fields)).attached


async def test_an_adapter_that_was_merged_for_want_of_a_gateway_stays_merged(yard, lora):
    await yard.start_all("quantizer", "deleter")
    assert "start the gateway" in (await submit(yard, lora, adapter="attach")).error.message
    first = await submit(yard, lora)
    assert "No gateway has run" in first.adapter.why
    await yard.state.router.announce("http://127.0.0.1:9")
    await yard.state.records.commit(first.submission_id, failure("deploy"))
    kept = await redeploy(yard, first)
    await yard.client.teardown(first.submission_id, wait=True)
    for record in (kept, await redeploy(yard, first)):
        assert (record.adapter, record.artifact.digest) == (first.adapter, first.artifact.digest)
    of_the_first_release = first.model_copy(update={"adapter": None, "artifact": None})
    assert _settled(of_the_first_release).how == "merged"


async def test_a_redeploy_needs_a_source_only_for_an_artifact_that_is_not_whole(
    routed, model, lora, tmp_path
):
    first = await submit(routed, lora)
    await routed.state.records.commit(first.submission_id, failure("deploy"))
    lora.rename(tmp_path / "away")
    kept = await redeploy(routed, first)
    assert (kept.attached.key, kept.weights.key) == (first.attached.key, first.weights.key)
    assert (kept.adapter.why, kept.adapter.rank) == (first.adapter.why, 4)

    await routed.state.records.commit(first.submission_id, failure("deploy", generation=2))
    (tmp_path / "away").rename(lora)
    (folder_of(first.weights) / "model.safetensors").unlink()
    mended = await redeploy(routed, first)
    assert (mended.attached.reused, mended.weights.reused) == (True, False)


async def test_an_attached_adapter_is_never_merged_by_a_redeploy(routed, model, lora):
    first = await submit(routed, lora)
    await routed.client.teardown(first.submission_id, wait=True)
    assert (await redeploy(routed, first)).attached.digest == first.attached.digest
    await routed.client.teardown(first.submission_id, wait=True)
    with_a_norm(lora, model)
    assert "a redeploy keeps" in (await redeploy(routed, first)).error.message


async def test_the_base_is_verified_and_gated_as_if_it_were_submitted(yard, lora):
    await yard.state.router.announce("http://127.0.0.1:9")
    await yard.start("quantizer", max_kl=1e-9)
    record = await submit(yard, lora, scheme="w4a16", adapter="attach")
    assert record.error.code == "fidelity_too_low"


async def test_a_whole_model_cannot_be_attached_and_says_that_nothing_is_merged(routed, model):
    assert "nothing to attach" in (await submit(routed, model, adapter="attach")).error.message
    record = await submit(routed, model, adapter="merge")
    assert record.adapter is None
    assert any("nothing to merge" in line for line in await routed.log(record.submission_id))


@pytest.mark.parametrize(
    ("gpus", "scheme", "works"), [(0, "w8a8", False), (0, "w4a16", True), (None, "w8a8", True)]
)
def test_vllm_takes_no_adapter_on_w8a8_on_a_cpu(gpus, scheme, works):
    settings = Settings().model_copy(update={"serving": "kserve", "gpus_per_replica": gpus})
    assert (engine_obstacle(settings, "LlamaForCausalLM", scheme) is None) == works


@pytest.mark.parametrize("alpha", [float("nan"), float("inf")])
async def test_an_alpha_that_is_no_number_is_refused(lora, alpha):
    edit_json(lora / CONFIG, lora_alpha=alpha)
    with pytest.raises(PermanentError, match="bad lora_alpha"):
        await plan_for(lora)
