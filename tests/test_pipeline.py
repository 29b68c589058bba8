"""All the services together, in this process, with real predictors."""

import asyncio
import json

import psutil
import pytest

from modelyard import ModelyardError, SyncClient
from tests.artifacts import rewrite
from tests.tiny_models import build_model
from tests.waiting import eventually


def predictors(yard):
    return [
        process
        for process in psutil.process_iter(["cmdline"])
        if "modelyard.services.predictor" in (words := process.info["cmdline"] or [])
        and any(str(yard.settings.home) in word for word in words)
    ]


async def test_a_redeployed_model_is_not_harmed_by_its_earlier_generations_events(yard, tiny_llama):
    await yard.start_all(evaluations=("profile", "score"))
    first = await yard.client.submit(tiny_llama, wait=True, evaluations=())
    assert first.is_settled  # as a candidate does, it has asked for no profile and no score
    name = first.submission_id
    inactive = await yard.client.deactivate(name, wait=True)
    assert (inactive.status, predictors(yard), len(yard.artifacts())) == ("inactive", [], 1)
    with pytest.raises(ModelyardError, match="is inactive"):
        await yard.client.chat(name, "Hello?")
    earlier = await yard.events()

    record = await yard.client.redeploy(name, wait=True)
    assert (record.status, record.generation, record.artifact.reused) == ("deployed", 2, True)
    assert "gibberish" in record.flags  # its weights are random
    [predictor] = predictors(yard)
    about = {"submission_id": name, "generation": 1}
    failed = {"subject": "stage.failed", "stage": "check", "code": "late", "message": "Late."}
    for event in [*earlier[1:], about | failed, about | {"subject": "submission.teardown"}]:
        await yard.publish(event.pop("subject"), event)
    await yard.drained()
    after = await yard.client.status(name)
    assert after.as_json() == record.as_json() | {"device_seconds": after.device_seconds}
    assert predictors(yard) == [predictor]
    assert (await yard.client.chat(name, "Still there?")).candidates


async def test_a_predictor_outlives_its_deployer_and_is_restored_when_it_dies(yard, tiny_llama):
    replicas = await yard.start_all()
    first = await yard.client.submit(tiny_llama, wait=True)
    name = first.submission_id
    await replicas["deployer"].stop()
    assert (await yard.client.chat(name, "Hello?")).candidates

    predictors(yard)[0].kill()
    await yard.until(name, lambda record: record.stage == "restore")
    chat = asyncio.create_task(yard.client.chat(name, "Hello?"))
    await yard.start("deployer")
    assert (await chat).candidates
    record = await yard.client.status(name)
    assert (record.status, record.generation) == ("deployed", 1)
    assert (await yard.subjects()).count("submission.deployed") == 1


async def test_the_predictors_own_error_reaches_the_record(yard, tiny_llama):
    await yard.start_all("quantizer", "deleter")
    name = (await yard.client.submit(tiny_llama)).submission_id
    await yard.until(name, lambda record: record.stage == "deploy")
    config = yard.artifacts()[0] / "config.json"
    deeper = json.loads(config.read_text()) | {"num_hidden_layers": 9}
    await rewrite(config, json.dumps(deeper).encode())
    await yard.start("deployer")
    record = await yard.until(name, lambda record: record.is_settled)
    assert (record.status, record.error.stage, record.error.code) == (
        "failed",
        "deploy",
        "load_failed",
    )
    assert "model.layers." in record.error.message


async def test_a_model_that_fails_its_check_loses_its_service_and_keeps_its_artifact(
    yard, tiny_llama
):
    await yard.start_all(stress_gate_seconds=1e-6, stress_rounds=2)
    name = (await yard.client.submit(tiny_llama)).submission_id
    record = await yard.until(name, lambda record: record.is_settled)
    assert (record.status, record.error.code, record.stress.rounds) == (
        "failed",
        "stress_too_slow",
        2,
    )
    assert (predictors(yard), len(yard.artifacts())) == ([], 1)


async def test_a_teardown_in_mid_deploy_leaves_nothing(yard, tiny_llama):
    await yard.start_all()
    name = (await yard.client.submit(tiny_llama)).submission_id
    await eventually(lambda: predictors(yard))
    record = await yard.client.teardown(name, wait=True)
    assert (record.status, predictors(yard), yard.artifacts()) == ("torndown", [], [])


async def test_the_sync_client_has_the_same_verbs(yard):
    await yard.start_all("manager", "deleter")

    def script():
        with SyncClient(settings=yard.settings) as client:
            name = client.submit("org/name", model_name="Mine").submission_id
            with pytest.raises(ModelyardError, match="only a deployed model"):
                client.deactivate(name)
            with pytest.raises(ModelyardError, match=f"Did you mean {name}"):
                client.status("org-name_v2")
            assert client.pin(name).pinned
            assert client.teardown(name, wait=True).status == "torndown"
            assert next(client.tail(name, from_start=True))["subject"] == "submission.created"
            assert next(client.logs(name)).entry == f"Admitted org/name as {name}."
            return client.list()

    [record] = await asyncio.to_thread(script)
    assert record.display_name == "Mine"


async def test_an_assistant_chats_as_its_model_says_and_is_timed_on_usual_requests(yard, tmp_path):
    folder = build_model(tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 2}')
    await yard.start_all(evaluations=("profile",), profile_seconds=1, profile_max_concurrency=1)
    name = (await yard.client.submit(folder, preset="Assistant")).submission_id
    record = await yard.until(name, lambda record: record.profile or record.error, seconds=200)
    params = record.generation_params
    assert (record.preset, params.temperature, params.stopping_words) == ("assistant", 0.6, [])
    assert params.max_input_tokens + params.max_output_tokens == record.service.context == 512
    assert (record.profile.input_tokens, record.profile.output_tokens) == (256, 32)
    assert len((await yard.client.chat(name, "Hello?")).candidates) == 1
