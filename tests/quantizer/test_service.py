"""The quantizer on the bus: reuse, the gates, tokens, and who may remove an artifact."""

import asyncio
import shutil

import pytest

from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.schemas.events import SubmissionCreated
from modelyard.services.quantizer import service
from modelyard.settings import Settings
from modelyard.stores.folder import FolderStore
from tests.hub_standin import HubStandin
from tests.quantizer.checkpoints import edit_json, json_of
from tests.records import failure
from tests.tiny_models import build_adapter, build_model
from tests.waiting import eventually


@pytest.fixture
def hub(tiny_llama, monkeypatch):
    with HubStandin() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.commit = hub.publish("org/tiny", tiny_llama)
        yield hub


async def quantized(yard, record):
    return await yard.until(record.submission_id, lambda record: record.stage != "quantize")


async def quantize(yard, model, **fields):
    return await quantized(yard, await yard.client.submit(model, **fields))


async def test_a_resubmission_moves_no_weights(yard, hub):
    await yard.start("quantizer")
    first = await quantize(yard, "org/tiny")
    weights = hub.sent.pop("model.safetensors")
    resubmitted = await yard.client.resubmit(first.submission_id, generation_params={"top_k": 5})
    second = await quantized(yard, resubmitted)
    assert (first.model_revision, first.artifact.reused) == (hub.commit, False)
    assert (second.submission_id, second.artifact.reused) == ("org-tiny_v2", True)
    assert (second.artifact.uri, second.generation_params.top_k) == (first.artifact.uri, 5)
    assert hub.sent.get("model.safetensors", 0) < weights / 4, "only its header is read"


async def test_changed_weights_or_another_scheme_never_hit(yard, tmp_path):
    await yard.start("quantizer", compute_capability=9.0)
    first = await quantize(yard, build_model(tmp_path / "run", seed=1))
    second = await quantize(yard, build_model(tmp_path / "run", seed=2))
    third = await quantize(yard, tmp_path / "run", scheme="W8A8")
    artifacts = [record.artifact for record in (first, second, third)]
    assert [artifact.scheme for artifact in artifacts] == ["fp8", "fp8", "w8a8"]
    assert len({artifact.uri for artifact in artifacts if not artifact.reused}) == 3


async def test_two_submissions_at_once_quantize_once(yard, hub):
    hub.bytes_per_second = 1_000_000
    await yard.start("quantizer")
    await yard.start("quantizer")
    records = await asyncio.gather(quantize(yard, "org/tiny"), quantize(yard, "org/tiny"))
    assert sorted(record.artifact.reused for record in records) == [False, True]
    assert len(yard.artifacts()) == 1


async def test_an_artifact_goes_only_with_its_last_user(yard, tiny_llama):
    await yard.start_all("quantizer", "deleter")
    first, second = [await quantize(yard, tiny_llama) for _ in range(2)]
    await yard.client.teardown(first.submission_id, wait=True)
    assert len(yard.artifacts()) == 1
    await yard.client.teardown(second.submission_id, wait=True)
    assert yard.artifacts() == []


async def test_a_user_who_arrives_during_the_deletion_keeps_its_artifact(
    yard, tiny_llama, monkeypatch
):
    delete, deleting, go_on = FolderStore.delete, asyncio.Event(), asyncio.Event()

    async def held_up(self, key):
        deleting.set()
        await go_on.wait()
        await delete(self, key)

    monkeypatch.setattr(FolderStore, "delete", held_up)
    await yard.start_all("quantizer", "deleter")
    first = await quantize(yard, tiny_llama)
    await yard.client.teardown(first.submission_id)
    await deleting.wait()
    newcomer = await quantize(yard, tiny_llama)
    go_on.set()
    await yard.until(first.submission_id, lambda record: record.status == "torndown")
    [folder] = yard.artifacts()
    assert folder.as_uri() == newcomer.artifact.uri
    assert sum(file.stat().st_size for file in folder.iterdir()) >= newcomer.artifact.bytes


async def test_a_teardown_in_mid_quantizing_leaves_nothing(yard, hub):
    hub.bytes_per_second = 50_000
    await yard.start_all("quantizer", "deleter")
    record = await yard.client.submit("org/tiny")
    await eventually(yard.artifacts)
    record = await yard.client.teardown(record.submission_id, wait=True)
    assert (record.status, record.run_of("quantize").state) == ("torndown", "cancelled")
    assert yard.artifacts() == []


async def test_a_redeploy_finds_its_artifact_without_the_source_or_makes_it_again(
    yard, tiny_llama, tmp_path
):
    await yard.start_all("quantizer", "deleter")
    source = shutil.copytree(tiny_llama, tmp_path / "run")
    name = (await quantize(yard, source)).submission_id
    await yard.state.records.commit(name, failure("deploy"))
    source.rename(tmp_path / "away")
    assert (await quantized(yard, await yard.client.redeploy(name))).artifact.reused
    await yard.client.teardown(name, wait=True)
    (tmp_path / "away").rename(source)
    record = await quantized(yard, await yard.client.redeploy(name))
    assert (record.generation, record.artifact.reused) == (3, False)


async def test_an_artifact_of_the_first_release_is_reused_with_its_parallel_sizes(yard, tiny_llama):
    await yard.start("quantizer")
    first = await quantize(yard, tiny_llama)
    manifest = yard.artifacts()[0] / MANIFEST_NAME
    facts = json_of(manifest)["model"]
    assert facts.pop("tensor_parallel_sizes") == [1, 2, 4]
    edit_json(manifest, model=facts, devices=...)
    second = await quantize(yard, tiny_llama)
    assert (second.artifact.reused, second.model) == (True, first.model)


async def test_the_default_scheme_follows_the_detected_gpu(yard, tiny_llama, monkeypatch):
    monkeypatch.setattr(Settings, "serving_capability", 12.0)
    await yard.start("quantizer")
    assert (await quantize(yard, tiny_llama)).artifact.scheme == "fp8"


async def test_the_log_says_which_device_did_the_work(yard, tiny_llama):
    await yard.start("quantizer", quantize_device="cpu")
    record = await quantize(yard, tiny_llama, scheme="w4a16")
    lines = [line.entry async for line in yard.client.logs(record.submission_id)]
    assert "Rounded the weights on cpu, verified on cpu." in lines


async def test_a_damaged_artifact_is_made_again(yard, tiny_llama):
    await yard.start("quantizer")
    await quantize(yard, tiny_llama)
    [weights] = yard.artifacts()[0].glob("*.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:1000])
    assert not (await quantize(yard, tiny_llama)).artifact.reused
    assert weights.read_bytes() == whole


async def test_an_unknown_repo_fails_with_its_name(yard, hub):
    await yard.start("quantizer")
    record = await quantize(yard, "org/absent")
    assert record.status == "failed"
    assert "org/absent" in record.error.message


async def test_defaults_shrink_to_the_context_and_chosen_lengths_do_not(yard, tiny_llama):
    await yard.start("quantizer", light_defaults=False)
    refused = await quantize(yard, tiny_llama, generation_params={"max_input_tokens": 600})
    assert "context of 512 tokens" in refused.error.message
    assert yard.artifacts() == []
    fitted = await quantize(yard, tiny_llama)
    assert (fitted.max_input_tokens, fitted.max_output_tokens, fitted.best_of) == (448, 64, 8)


async def test_a_model_without_a_chat_template_gets_the_pygmalion_formatter(yard, tmp_path):
    await yard.start("quantizer")
    record = await quantize(yard, build_model(tmp_path / "plain", chat_template=False))
    assert record.formatter.response_template == "{bot_name}:"


async def test_the_operators_gate_fails_a_model_that_changes_too_much(yard, tiny_llama):
    await yard.start_all("quantizer", "deleter", max_kl=1e-9)
    record = await quantize(yard, tiny_llama, scheme="w4a16")
    assert record.error.code == "fidelity_too_low"
    assert "the limit is 1e-09" in record.error.message
    await yard.until(record.submission_id, lambda record: record.is_settled)
    assert yard.artifacts() == []


async def test_a_token_opens_a_private_repo_once_and_is_stored_nowhere(
    yard, hub, tiny_llama, tmp_path
):
    hub.publish("org/private", tiny_llama, token="hf_sesame")
    await yard.start("quantizer")
    record = await quantize(yard, "org/private", hf_auth_token="hf_sesame")
    assert record.artifact is not None
    await yard.drained()
    assert await yard.state.source_tokens.get(record.ledger.admission_key) is None
    stored = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert any("jetstream" in file.parts for file in stored)
    assert not any(b"hf_sesame" in file.read_bytes() for file in stored)
    assert (await quantize(yard, "org/private")).status == "failed", "reuse needs access too"


async def test_a_developer_gets_neither_the_operators_token_nor_folders(
    yard, hub, tiny_llama, monkeypatch
):
    hub.publish("org/private", tiny_llama, token="hf_operator")
    monkeypatch.setenv("HF_TOKEN", "hf_operator")
    await yard.start("quantizer")
    for model in ("org/private", str(tiny_llama)):
        assert (await quantize(yard, model)).artifact is not None
        event = SubmissionCreated(model_repo=model, is_internal_developer=False)
        assert (await quantized(yard, await yard.state.requests.submit(event))).status == "failed"


async def test_the_preset_assistant_samples_as_the_adapter_or_else_its_base_recommends(
    yard, model, tmp_path
):
    await yard.start("quantizer")
    edit_json(model / "generation_config.json", temperature=0.6, top_p=0.9)
    lora = build_adapter(tmp_path / "lora", model)

    async def sampling(**fields):
        params = (await quantize(yard, lora, **fields)).generation_params
        return params.temperature, params.top_p

    assert await sampling() == (1, 1)
    assert await sampling(preset="assistant") == (0.6, 0.9)
    (lora / "generation_config.json").write_text('{"temperature": 0.3}')
    assert await sampling(preset="assistant") == (0.3, 1)
    (lora / "generation_config.json").write_text('{"top_p": 95}')
    refused = await quantize(yard, lora, preset="assistant")
    assert (refused.error.code, refused.ledger.claims) == ("bad_generation_config", ())
    assert "top_p" in refused.error.message


async def test_the_preset_assistant_takes_stops_and_penalties_and_names_what_it_leaves(yard, model):
    await yard.start("quantizer")
    taken = {"stop_strings": "###", "presence_penalty": 1.5, "frequency_penalty": 0.5}
    defaults = {"num_beams": 1, "min_length": 0, "use_cache": True}
    left = {"no_repeat_ngram_size": 3, "max_new_tokens": 20, "forced_eos_token_id": 0}
    edit_json(model / "generation_config.json", **taken, **defaults, **left)
    record = await quantize(yard, model, preset="assistant")
    params = record.generation_params
    assert params.stopping_words == ["###"]
    assert (params.presence_penalty, params.frequency_penalty) == (1.5, 0.5)
    log = str([line.entry async for line in yard.client.logs(record.submission_id)])
    assert "s forced_eos_token_id, max_new_tokens, no_repeat_ngram_size. " in log


async def test_a_broken_template_is_refused_before_any_weight_moves_unless_it_is_unused(
    yard, tmp_path
):
    await yard.start("quantizer")
    model = build_model(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{% for message in messages %}")
    refused = await quantize(yard, model)
    assert (refused.error.code, refused.ledger.claims) == ("bad_chat_template", ())
    assert (await quantize(yard, model, formatter={})).artifact


async def test_max_context_bounds_an_assistants_defaults_and_not_what_was_chosen(yard, tiny_llama):
    await yard.start("quantizer", max_context=200)

    async def lengths(**chosen):
        record = await quantize(yard, tiny_llama, preset="assistant", generation_params=chosen)
        return record.generation_params.max_input_tokens, record.generation_params.max_output_tokens

    assert await lengths() == (150, 50)
    assert await lengths(max_output_tokens=120) == (80, 120)
    assert await lengths(max_input_tokens=400) == (400, 50)


async def test_what_vllm_would_refuse_is_refused_only_where_vllm_serves(yard, model, monkeypatch):
    edit_json(model / "config.json", hidden_act="gelu")
    await yard.start("quantizer")
    assert (await quantize(yard, model)).error is None
    monkeypatch.setattr(service, "serving_engine", lambda _: ("vllm", []))
    refused = await quantize(yard, model)
    assert (refused.error.code, refused.ledger.claims) == ("unsupported_by_engine", ())


async def test_base_model_gives_an_outside_developer_no_folder_and_no_token(
    yard, hub, tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_operator")
    hub.publish("org/private", tiny_llama, token="hf_operator")
    hub.publish("org/lora", build_adapter(tmp_path / "lora", tiny_llama))
    await yard.start("quantizer")
    for base, code in ((str(tiny_llama), "folder_not_allowed"), ("org/private", "no_such_model")):
        assert (await quantize(yard, "org/lora", base_model=base)).error is None
        asked = SubmissionCreated(
            model_repo="org/lora", base_model=base, is_internal_developer=False
        )
        refused = await quantized(yard, await yard.state.requests.submit(asked))
        assert refused.error.code == code
