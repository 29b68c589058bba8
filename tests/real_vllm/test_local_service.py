"""vLLM as a local service: its flags, its failures and its end."""

import json
import shutil

import psutil
import pytest
import requests

from tests.waiting import eventually, is_gone

START_SECONDS = 600


async def start(yard, tiny_llama, *vllm_arguments, count=1, **settings):
    services = ("quantizer", "deployer", "deleter")
    await yard.start_all(*services, engine="vllm", vllm_arguments=vllm_arguments, **settings)
    return [(await yard.client.submit(tiny_llama)).submission_id for _ in range(count)]


def processes_of(name):
    """The API process, and the engine process."""
    every = psutil.Process().children()
    [api] = [each for each in every if each.status() != "zombie" and name in each.cmdline()]
    [engine] = [each for each in api.children() if "EngineCore" in " ".join(each.cmdline())]
    return api, engine


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (
            ("--max-model-len", "99999"),
            "load_failed",
            "1 validation error for ModelConfig Value error, User-specified max_model_len (99999)",
        ),
        (("--kv-cache-memory-bytes", "70000"), "out_of_memory", "KV cache is needed"),
    ],
    ids=["in the API process", "in the engine process"],
)
async def test_a_failed_start_leaves_its_cause_and_its_log(
    yard, tiny_llama, arguments, code, cause
):
    [name] = await start(yard, tiny_llama, *arguments, max_context=1)  # so it is tried once
    record = await yard.until(name, lambda r: r.error and r.is_settled, START_SECONDS)
    assert (record.error.code, cause in record.error.message) == (code, True), record.error
    assert "Traceback" not in record.error.message
    [end] = [line for line in await yard.log(name) if line.startswith("The end of the log")]
    assert ("Traceback" in end, cause[-18:] in end) == (True, True), end
    assert list(yard.settings.home.glob("services/*/*/")) == []


async def test_a_cache_too_small_for_the_longer_context_fails_no_model(yard, tiny_llama, tmp_path):
    config = shutil.copytree(tiny_llama, tmp_path / "long") / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 8192})
    )
    [name] = await start(yard, config.parent, "--kv-cache-memory-bytes", "1000000")
    record = await yard.until(name, lambda r: r.endpoint or r.error, START_SECONDS)
    assert (record.error, record.service.context) == (None, record.needs.context)


async def test_two_start_at_once_in_their_own_bytes_and_leave_no_engine_behind(
    yard, tiny_llama, gpus
):
    gpus.have(80)  # so that they get a GPU's flags, though they compute on the CPU
    names = await start(yard, tiny_llama, "--max-model-len", "123", count=2)
    for name in names:
        record = await yard.until(name, lambda r: r.endpoint or r.error, START_SECONDS)
        assert record.error is None
        [model] = requests.get(f"{record.endpoint}/v1/models", timeout=60).json()["data"]
        assert (model["id"], model["max_model_len"]) == (name, 123)
        assert record.service.context == 123
        metrics = requests.get(f"{record.endpoint}/metrics", timeout=60).text
        assert f'kv_cache_memory_bytes="{32_768 * record.model.kv_bytes_per_token}"' in metrics

    (killed, orphan), spared = map(processes_of, names)
    killed.kill()
    await eventually(lambda: is_gone(killed.pid))
    assert not is_gone(orphan.pid)
    await yard.start("manager")
    await eventually(lambda: is_gone(orphan.pid))
    assert [is_gone(each.pid) for each in spared] == [False, False]
    for name in names:
        await yard.client.teardown(name, wait=True)
    assert [is_gone(each.pid) for each in spared] == [True, True]
