"""A developer gets no weights through the operator's cache or logins."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from modelyard.bus.layout import open_table
from modelyard.errors import PermanentError
from modelyard.schemas.events import SubmissionCreated
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.services.quantizer import publicity
from modelyard.services.scorer.fetching import fetch
from tests.quantizer.checkpoints import edit_json, refusal
from tests.quantizer.test_service import quantized
from tests.records import deployed
from tests.tiny_models import build_adapter
from tests.waiting import eventually


@pytest.fixture
def offline(hub, tiny_llama, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("private", "offered"):
        cached = Path(constants.HF_HUB_CACHE) / f"models--org--{name}"
        shutil.copytree(tiny_llama, cached / "snapshots" / ("a" * 40))
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text("a" * 40)


async def submit(yard, model, token=None, *, internal=False):
    event = SubmissionCreated(model_repo=model, is_internal_developer=internal)
    return await quantized(yard, await yard.state.requests.submit(event, token))


async def test_offline_a_developer_gets_only_the_repos_that_are_offered(yard, offline):
    await yard.start("quantizer", offline_repos=("org/offered",))
    assert (await submit(yard, "org/private", internal=True)).artifact
    assert (await submit(yard, "org/offered")).artifact
    cached = await submit(yard, "org/private", "hf_guess")
    absent = await submit(yard, "org/absent")
    assert cached.error.code == "not_offered"
    assert cached.error.message.replace("private", "absent") == absent.error.message


async def test_offline_the_cache_is_no_base_for_a_developers_adapter(offline, tiny_llama, tmp_path):
    lora = build_adapter(tmp_path / "lora", tiny_llama)
    assert "offline_repos" in await refusal(lora, base_model="org/private", offline_repos=())
    edit_json(lora / "adapter_config.json", base_model_name_or_path="org/private")
    assert "offline_repos" in await refusal(lora, offline_repos=())


def test_offline_the_cache_is_no_reward_model_or_judge_for_a_developer(offline):
    offered = {"trusted": False, "offline_repos": ("org/offered",)}
    with pytest.raises(PermanentError, match="offline_repos"):
        fetch("org/private", **offered)
    assert fetch("org/offered", **offered).folder.is_dir()
    assert fetch("org/private", trusted=True).folder.is_dir()


async def test_a_repo_is_public_only_if_the_hub_says_so(yard, hub, tiny_llama):
    hub.publish("org/public", tiny_llama)
    hub.publish("org/private", tiny_llama, token="hf_sesame")
    await yard.start("quantizer")
    assert (await submit(yard, "org/public", "hf_sesame")).is_public
    private = await submit(yard, "org/private", "hf_sesame")
    folder = await submit(yard, str(tiny_llama), internal=True)
    assert [(bool(it.artifact), it.is_public) for it in (private, folder)] == [(True, False)] * 2


async def test_the_hub_is_asked_once_and_with_no_token_about_an_earlier_releases_repos(
    yard, hub, tiny_llama, monkeypatch
):
    monkeypatch.setattr(publicity, "PAUSE_SECONDS", 0)
    monkeypatch.setenv("HF_TOKEN", "hf_sesame")
    hub.publish("org/public", tiny_llama)
    hub.publish("org/private", tiny_llama, token="hf_sesame")
    hub.publish("org/gated", tiny_llama, token="hf_sesame", gated=True)
    repos = {"a": "org/private", "b": "org/public", "c": "org/gated", "d": "org/gone"}
    for name, repo in repos.items():
        record = with_fields(deployed(name, model_repo=repo), model_revision="c0ffee")
        await yard.state.records.create(record)
    await yard.start("quantizer")
    installation = await open_table(yard.state.link, "installation", publicity._Installation)

    async def has_asked():
        return (await installation.get("current")).knows_public_repos

    await eventually(has_asked)
    found = await yard.state.records.each(repos)
    assert [name for name, record in found.items() if record.is_public] == ["b", "c"]
    assert (await installation.get("current")).id == yard.state.installation
    assert hub.logins.pop() is None
    await (await publicity.Publicity.open(yard.state)).learn()
    assert not hub.logins


async def test_behind_a_proxy_the_operators_netrc_opens_no_repo(
    hub, tiny_llama, tmp_path, monkeypatch
):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login operator password hf_sesame")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("https_proxy", hub.url)  # never used, since the Hub's URL is http
    hub.publish("org/private", tiny_llama, token="hf_sesame")
    assert "not found" in await refusal("org/private", token="")
    assert hub.logins == {None}
