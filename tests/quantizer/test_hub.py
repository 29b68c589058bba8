"""Models on the Hub: pinned, read no more than is needed, and patient with its faults."""

import asyncio
import shutil
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from huggingface_hub import constants

from modelyard.errors import TemporaryError
from modelyard.schemas.source import parse_model
from modelyard.services.quantizer import hub as hub_source
from modelyard.services.quantizer.build import build_artifact
from modelyard.stores.folder import FolderStore
from modelyard.system.processes import free_port
from tests.quantizer.checkpoints import assert_same_tensors, plan_for, quantize, refusal
from tests.tiny_models import build_model

REPO = "org/model"


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        (" org/model ", (REPO, None)),
        ("gpt2@v1", ("gpt2", "v1")),
        ("org/model@refs/pr/3", (REPO, "refs/pr/3")),
        ("https://huggingface.co/org/model?library=vllm#use", (REPO, None)),
        ("hf.co/org/model/tree/dev", (REPO, "dev")),
        ("https://huggingface.co/org/model/blob/refs%2Fpr%2F3/config.json", (REPO, "refs/pr/3")),
        ("https://huggingface.co/gpt2/tree/main", ("gpt2", "main")),
        ("./runs/a@b", ("./runs/a@b", None)),
        ("~/my model", ("~/my model", None)),
    ],
)
def test_a_model_is_named_by_id_url_or_path(text, parsed):
    assert parse_model(text) == parsed


@pytest.mark.parametrize(
    "text", ["", "a/b/c", "a b", "org/..", "https://example.org/a/b", "hf.co/datasets/a/b"]
)
def test_anything_else_is_no_model(text):
    with pytest.raises(ValueError, match="Give"):
        parse_model(text)


@pytest.mark.parametrize("name", ["01-ai/7b", "org/" + "n" * 90])
@pytest.mark.parametrize("spelling", ["{}", "https://huggingface.co/{}/tree/main"])
async def test_odd_names_and_pasted_urls_work(hub, model, name, spelling):
    commit = hub.publish(name, model)
    assert (await plan_for(spelling.format(name))).revision == commit


@pytest.mark.parametrize("quirk", [None, "sizes_in_info", "ranges"])
async def test_a_repo_gives_the_same_artifact_as_its_folder(hub, sharded, tmp_path, out, quirk):
    if quirk:
        setattr(hub, quirk, False)
    hub.publish(REPO, sharded)
    from_hub = await quantize(REPO, out, verify=True)
    from_folder = await quantize(sharded, tmp_path / "local", verify=True)
    assert (from_hub.files, from_hub.fidelity) == (from_folder.files, from_folder.fidelity)
    assert not Path(constants.HF_HUB_CACHE).exists()


async def test_one_file_comes_over_several_streams(hub, model, tmp_path, out, monkeypatch):
    monkeypatch.setattr(hub_source, "_SMALLEST_STREAM_BYTES", 1000)
    hub.publish(REPO, model)
    assert (await quantize(REPO, out)).files == (await quantize(model, tmp_path / "local")).files


async def test_only_what_is_needed_is_downloaded(hub, sharded, out):
    needed = {path.name for path in sharded.iterdir()}
    for name in (
        "consolidated.safetensors",
        "pytorch_model.bin",
        "m.gguf",
        "m.onnx",
        "optimizer.pt",
    ):
        (sharded / name).write_bytes(b"x" * 1000)
    hub.publish(REPO, sharded)
    await quantize(REPO, out)
    assert hub.sent.keys() == needed


async def test_a_plan_reads_only_headers_and_a_second_only_proves_access(hub, model):
    hub.publish(REPO, model)
    first = await plan_for(REPO)
    assert hub.sent["model.safetensors"] < first.source_bytes / 10
    hub.sent.clear()
    assert (await plan_for(REPO)).digest == first.digest
    assert hub.sent == {"config.json": 1}


async def test_the_digest_follows_content_and_the_build_stays_on_its_commit(
    hub, model, tmp_path, out
):
    commit = hub.publish(REPO, model)
    hub.publish("other/name", model)
    plan = await plan_for(REPO)
    hub.publish(REPO, build_model(tmp_path / "newer", seed=1))
    assert (await plan_for(REPO)).digest != plan.digest
    assert (await plan_for("other/name")).digest == plan.digest
    assert (await plan_for(f"{REPO}@{commit}")).digest == plan.digest
    await build_artifact(plan, FolderStore(out.parent), out.name)
    await quantize(model, tmp_path / "local")
    assert_same_tensors(out, tmp_path / "local")


async def test_no_such_repo_or_revision(hub, model):
    hub.publish(REPO, model)
    assert "org/other was not found on the Hub" in await refusal("org/other")
    assert "org/other@mian was not found on the Hub" in await refusal("org/other@mian")
    assert f"{REPO} has no revision 'v2'" in await refusal(REPO, revision="v2")
    assert not hub.sent


@pytest.mark.parametrize(("gated", "words"), [(True, "is gated"), (False, "for a private repo")])
async def test_access_is_proven_every_time(hub, model, monkeypatch, gated, words):
    hub.publish(REPO, model, token="secret", gated=gated)
    await plan_for(REPO, token="secret")
    assert words in await refusal(REPO)
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert "secret" not in repr(await plan_for(REPO))


def put_in_cache(folder, commit):
    cached = Path(constants.HF_HUB_CACHE) / "models--org--model"
    shutil.copytree(folder, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)


async def test_files_in_the_users_cache_are_not_downloaded(hub, model, out):
    put_in_cache(model, hub.publish(REPO, model))
    await quantize(REPO, out)
    assert hub.sent == {"config.json": 1}


async def test_offline_the_cache_alone_is_used(hub, model, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in await refusal(REPO)
    put_in_cache(model, "a" * 40)
    assert (await plan_for(REPO)).revision == "a" * 40


async def test_time_outs_429_5xx_and_cut_transfers_are_retried(
    hub, model, tmp_path, out, monkeypatch
):
    monkeypatch.setattr(hub_source, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(hub_source, "_WRITE_BYTES", 10_000)
    hub.publish(REPO, model)
    hub.faults = [503, None, 429, "stall", 500, "cut", 502, "cut"]
    assert (await quantize(REPO, out)).files == (await quantize(model, tmp_path / "local")).files
    assert not hub.faults


async def test_a_hub_that_stays_down_is_a_temporary_error(hub, model):
    hub.publish(REPO, model)
    hub.faults = [503] * 50
    with pytest.raises(TemporaryError, match=r"5 times in a row on org/model \(HTTP 503\)"):
        await plan_for(REPO)


@pytest.fixture
async def front(hub, model, monkeypatch):
    """Stands before the Hub. A request for weights gets the next of its `answers`, if any."""
    hub.publish(REPO, model)

    async def answer(request):
        if request.path == "/signed":
            server.signed.append(request.raw_path)
            return web.Response(status=403)
        if request.path.endswith(".safetensors") and server.answers:
            status, headers = server.answers.pop(0)
            return web.Response(status=status, headers=headers)
        raise web.HTTPTemporaryRedirect(hub.url + request.raw_path)

    async with RawTestServer(answer, host="127.0.0.1") as server:
        server.answers, server.signed = [], []
        monkeypatch.setenv("HF_ENDPOINT", str(server.make_url("")))
        yield server


async def test_the_hubs_rate_limit_is_waited_out(front, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def noted(seconds):
        pauses.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", noted)
    front.answers = [(429, {"RateLimit": f'"resolvers";r={r};t=280'}) for r in (9, 0)]
    await plan_for(REPO)
    assert [pause for pause in pauses if pause > 1] == [281]

    hub_source._remembered.clear()
    front.answers = [(429, {"RateLimit": '"resolvers";r=0;t=3600'})]
    with pytest.raises(TemporaryError, match=r"for 3601 s \(HTTP 429\).*HF_TOKEN"):
        await plan_for(REPO)


async def test_a_signed_url_is_followed_as_it_is_and_its_403_is_no_gate(front):
    signed = "/signed?type=a%2Fb&name=UTF-8%27%27x%3B&Signature=hush%7E"
    front.answers = [(302, {"Location": signed})] * (hub_source.ATTEMPTS + 1)
    with pytest.raises(TemporaryError, match=r"HTTP 403 from its CDN.*blocks 127.0.0.1") as raised:
        await plan_for(REPO)
    assert "hush" not in raised.value.message
    assert set(front.signed) == {signed}
    await plan_for(REPO)  # one more is refused, and the next signature holds
    assert not front.answers


async def test_a_hub_that_needs_no_proxy_may_redirect_to_a_host_that_does(front, monkeypatch):
    proxied = []

    async def proxy(request):
        proxied.append((str(request.url), request.headers.get("Proxy-Authorization")))
        return web.Response(status=404)

    cdn = f"http://localhost:{free_port()}/file"
    front.answers = [(302, {"Location": cdn})]
    async with RawTestServer(proxy) as server:
        monkeypatch.setenv("http_proxy", f"http://me:pw@127.0.0.1:{server.port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        await refusal(REPO)
    assert proxied == [(cdn, "Basic bWU6cHc=")]


async def test_a_spent_download_allowance_is_no_missing_file(front):
    front.answers = [(402, {"X-Error-Code": "EgressLimitReached"})]
    assert "used up its downloads" in await refusal(REPO)
