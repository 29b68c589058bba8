"""Candidates are submitted once, and are always answered by the weights that were named."""

import shutil

import pytest

from modelyard import Client
from modelyard.client import over_http, watching
from modelyard.client.candidates import submit_candidates
from modelyard.client.over_nats import OverNats
from modelyard.schemas.events import SubmissionCreated
from modelyard.state.records import Records
from tests import records
from tests.client.runs import save_adapter, save_checkpoint, save_run
from tests.client.test_transports import refusal
from tests.tiny_models import build_adapter


@pytest.fixture
def run(tmp_path):
    return save_run(tmp_path / "pirate", 100, 200)


async def ids(client, *candidates, evaluate=False, **fields):
    found = await submit_candidates(client, candidates, fields, evaluate=evaluate)
    return [record.submission_id for record in found]


async def deploy(yard, submission_id, **quantized):
    for change in (records.quantized(**quantized), records.ready(), records.checked()):
        await yard.state.records.commit(submission_id, change)


async def test_a_run_is_submitted_once_until_its_files_or_settings_change(
    site, client, run, monkeypatch
):
    for everything in ("scan", "newest"):
        monkeypatch.delattr(Records, everything)
    first, second = await submit_candidates(client, [run, run / "checkpoint-200"], {})
    assert (first.submission_id, first.step, first.eval_loss) == ("pirate-100_v1", 100, 0.01)
    assert (second.preset, second.submission.evaluations) == ("assistant", ())

    await deploy(site.yard, "pirate-100_v1")
    await client.deactivate("pirate-100_v1")
    (run / "checkpoint-100" / "optimizer.pt").write_text("no part of the model")
    again = await submit_candidates(client, [run, "pirate-200_v1"], {})
    assert [(r.submission_id, r.status, r.generation) for r in again] == [
        ("pirate-100_v1", "pending", 2),
        ("pirate-200_v1", "pending", 1),
    ]

    save_adapter(run / "checkpoint-200")
    assert await ids(client, run) == ["pirate-100_v1", "pirate-200_v2"]
    await client.teardown("pirate-100_v1")
    assert await ids(client, run) == ["pirate-100_v2", "pirate-200_v2"]
    assert await ids(client, run, evaluate=True) == ["pirate-100_v3", "pirate-200_v3"]
    [own] = await submit_candidates(client, [run / "checkpoint-100"], {"preset": "chaiverse"})
    assert (own.submission_id, own.preset) == ("pirate-100_v4", "chaiverse")
    assert (await client.submit(run / "checkpoint-100")).submission_id == "checkpoint-100_v1"


async def test_sweeps_files_and_ids_are_candidates_and_settings_are_honoured(
    site, client, tmp_path, caplog, monkeypatch
):
    caplog.set_level("INFO", "modelyard.client")
    (file := tmp_path / "try.yaml").write_text("model_repo: org/a\nsweep: {top_k: [1, 2]}")
    members = await submit_candidates(client, [file], {})
    both = ["org-a_v1", "org-a_v2"]
    assert await ids(client, members[0].submission.sweep_id) == await ids(client, file) == both

    monkeypatch.delattr(OverNats, "records")  # only a sweep's id needs every record
    await deploy(site.yard, "org-a_v1", model_revision="c0ffee")
    assert await ids(client, file) == both
    assert "org/a is org-a_v1, at commit c0ffee" in caplog.text
    assert await ids(client, "org-a_v1", preset="assistant") == ["org-a_v1"]
    for _ in range(2):
        [other] = await submit_candidates(client, ["org-a_v1"], {"scheme": "fp8"})
        asked = other.submission
        assert (other.submission_id, asked.scheme, asked.revision) == ("org-a_v3", "fp8", "c0ffee")
        assert asked.generation_params.top_k == 1

    assert "Did you mean org-a_v" in (await refusal(ids(client, "org/b", "org-a_v9")))[1]
    assert "have the id x" in (await refusal(ids(client, "org/b", "org/c", submission_id="x")))[1]
    many = [f"org/m{n}" for n in range(129)]
    assert "129 candidates" in (await refusal(ids(client, *many)))[1]
    assert (await client.newest(1))[1] == 3


async def test_an_id_is_never_given_the_weights_that_have_replaced_its_own(site, run):
    client = site.yard.client
    await client.submit_run(run)
    save_adapter(run / "checkpoint-100")
    assert "has changed" in (await refusal(ids(client, "pirate-100_v1", alone=True)))[1]
    assert (await client.resubmit("pirate-100_v1")).eval_loss is None
    await client.teardown("pirate-200_v1")
    assert "weights are gone" in (await refusal(ids(client, "pirate-200_v1")))[1]


async def test_a_copy_of_a_submission_with_other_weights_is_not_taken_for_it(site, run, tmp_path):
    client = site.yard.client
    first, _ = await client.submit_run(run)
    await client.submit(first.submission, model_repo=save_adapter(tmp_path / "other"))
    assert await ids(client, run) == ["pirate-100_v1", "pirate-200_v1"]


async def test_another_developer_cannot_slip_in_under_a_sweeps_or_a_folders_name(
    site, run, caplog, monkeypatch
):
    client = site.yard.client
    await client.submit_sweep("org/a", {"top_k": [1, 2]}, submission_id="try")
    theirs = {"model_repo": "org/b", "submission_id": "pirate", "sweep_id": "sweep-try"}
    await site.bob.post("/models/submit", theirs)
    assert await ids(client, "sweep-try") == ["try-1", "try-2"]
    assert "Left pirate out of sweep-try" in caplog.text
    monkeypatch.chdir(run.parent)
    assert await ids(client, "pirate") == ["pirate"]
    assert "For the folder, write ./pirate." in caplog.text
    assert await ids(client, "./pirate") == ["pirate-100_v1", "pirate-200_v1"]


async def test_a_developer_cannot_inherit_the_artifact_of_the_operators_folder(site, run):
    first, _ = await site.yard.client.submit_run(run)
    copied = {"resubmits": first.submission_id, "stamp": first.submission.stamp}
    for model, status in [(first.model_repo, 403), ("org/b", 400)]:
        answer = await site.bob.send("POST", "/models/submit", copied | {"model_repo": model})
        assert answer.status == status


async def test_a_change_to_an_adapters_base_makes_a_new_submission(site, tmp_path):
    base = save_adapter(tmp_path / "base")
    adapter = save_adapter(tmp_path / "lora", base)
    assert await ids(site.yard.client, adapter) == ["lora_v1"]
    save_adapter(base)
    assert await ids(site.yard.client, adapter) == ["lora_v2"]


async def test_a_developer_gets_only_their_own_and_hears_of_the_quota_first(site, run, monkeypatch):
    sent, upload = [], over_http.upload
    monkeypatch.setattr(over_http, "upload", lambda *a, **k: sent.append(a[1]) or upload(*a, **k))
    small, _ = await site.start_gateway(upload_bytes_per_developer=1000)
    carol = await site.new_key("carol", live_models=4)
    async with (
        Client(url=site.url, key=carol.key) as client,
        Client(url=small, key=carol.key) as cramped,
    ):
        assert "bytes to upload" in (await refusal(ids(cramped, run)))[1]
        too_many = ids(client, run, sweep={"top_k": [1, 2, 3]})
        assert "need 6 more of your 4" in (await refusal(too_many))[1]
        assert sent == []
        hers = await ids(client, run, sweep={"top_k": [1, 2]})
        assert await ids(cramped, run, sweep={"top_k": [1, 2]}) == hers
        assert (len(hers), len(sent)) == (4, 2)
    for key in (site.bob.key, site.admin.key):
        async with Client(url=site.url, key=key) as other:
            assert not {*await ids(other, run, sweep={"top_k": [1]})} & {*hers}


async def test_a_watch_outlasts_a_deleted_checkpoint_and_ends_with_the_training(
    site, run, monkeypatch
):
    upload = over_http.upload

    def rotating(gateway, folder, **options):
        if folder.name == "checkpoint-300":
            shutil.rmtree(folder)
        return upload(gateway, folder, **options)

    monkeypatch.setattr(over_http, "upload", rotating)
    monkeypatch.setattr(watching, "LOOK_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(watching, "QUIET_SECONDS", 0.1)
    async with Client(url=site.url, key=site.alice.key) as client:
        watch = client.watch_run(run)
        assert (await anext(watch)).step == 100
        shutil.rmtree(run / "checkpoint-200")
        save_checkpoint(run, 300)
        save_checkpoint(run, 400, max_steps=400)
        save_adapter(run)
        assert [each.submission_id async for each in watch] == ["pirate-400_v1", "pirate_v1"]


async def quantized(yard, record):
    return await yard.until(record.submission_id, lambda record: record.stage != "quantize")


async def test_a_resubmission_takes_the_artifact_once_the_folder_is_gone(
    site, tiny_llama, tmp_path
):
    yard, run = site.yard, tmp_path / "run"
    await yard.start("quantizer")
    base = shutil.copytree(tiny_llama, run / "base")
    lora = build_adapter(run / "lora", base)
    ways = [(base, "auto"), (lora, "merge"), (lora, "attach")]
    made = [await yard.client.submit(model, adapter=way, scheme="w8a8") for model, way in ways]
    made = [await quantized(yard, record) for record in made]
    shutil.rmtree(run)

    async with Client(url=site.url, key=site.admin.key) as remote:
        for first in made:
            name = first.submission_id
            again = [
                await yard.client.resubmit(name, generation_params={"top_k": 3}),
                *await remote.resubmit_sweep(name, {"top_k": [3]}),
                *await submit_candidates(
                    remote, [name], {"generation_params": {"top_k": 3}, "alone": True}
                ),
            ]
            for record in [await quantized(yard, each) for each in again]:
                assert (record.error, record.generation_params.top_k) == (None, 3)
                assert record.artifact.key == first.artifact.key
                assert record.weights.key == first.weights.key
                users = (await yard.state.artifacts.usage(first.weights.digest)).users
                assert record.submission_id in users

        for field, value in {"scheme": "fp8", "adapter": "merge", "base_model": "o/b"}.items():
            failed = await quantized(yard, await remote.resubmit(name, **{field: value}))
            assert f"no longer exists, and another {field} cannot" in failed.error.message
        assert "another scheme" in (await refusal(ids(remote, name, scheme="fp8")))[1]

    theft = {"model_repo": str(lora), "resubmits": name}
    assert (await site.alice.send("POST", "/models/submit", theft)).refusal == (403, "forbidden")
    outsiders = SubmissionCreated(**theft, is_internal_developer=False)
    other_folder = SubmissionCreated(model_repo=str(run / "other"), resubmits=name)
    for created, code in [(outsiders, "folder_not_allowed"), (other_folder, "no_such_model")]:
        assert (await quantized(yard, await yard.state.requests.submit(created))).error.code == code
