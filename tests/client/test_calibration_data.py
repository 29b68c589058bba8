"""Calibration data reaches the installation, and only its owner's submissions can name it."""

import json

import pytest

from modelyard import Client, Settings, Submission
from modelyard.client.candidates import submit_candidates
from modelyard.client.submissions import make_submission, make_sweep
from modelyard.documents.calibration_data import read_calibration_data
from modelyard.errors import PermanentError
from modelyard.schemas.calibration import MOST_DATA_BYTES, CalibrationData
from modelyard.state import calibration_data
from modelyard.state.calibration_data import KeptData


@pytest.fixture
def file(tmp_path, monkeypatch):
    """More than is kept, and far more than an event holds."""
    call = {"function": {"name": "add", "arguments": {"z": 1.0, "a": "é"}}}
    turns = [{"role": "user", "content": "Add"}, {"role": "assistant", "tool_calls": [call]}]
    rows = [{"text": f"{number} " + "é " * 600} for number in range(400)] + [{"messages": turns}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "data.jsonl"


async def kept(site, record):
    data = await KeptData.open(site.yard.state.link, record.developer_uid)
    return await data.use(record.submission.calibration_data)


async def test_a_file_is_sent_and_named_by_its_digest_in_every_way_to_submit(site, client, file):
    data, fields = read_calibration_data(file)[0], {"calibration_data": file.name}
    [candidate] = await submit_candidates(client, ["org/a"], fields)
    [again] = await submit_candidates(client, ["org/a"], fields)
    assert again.submission_id == candidate.submission_id
    plain = await client.submit("org/b", calibrate=False)
    records = [
        candidate,
        await client.submit(Submission(model_repo="org/c", developer_uid="alice", **fields)),
        await client.resubmit(plain.submission_id, calibration_data=file),
        (await client.submit_sweep("org/d", {"calibration_data": [None, file.name]}))[1],
        (await client.submit_sweep("org/e", {"calibrate": ["false", "true"]}, **fields))[1],
    ]
    file.unlink()
    records.append(await client.resubmit("org-c_v1", generation_params={"top_k": 3}))
    for record in records:
        assert (record.submission.calibration_data, record.submission.calibrates) == (
            data.digest,
            True,
        )
        assert (await kept(site, record)).digest == data.digest


async def test_a_developer_can_name_neither_a_servers_file_nor_anothers_data(site, file):
    async with Client(settings=Settings(url=site.url, key=site.alice.key)) as alice:
        hers = await alice.submit("org/a", calibration_data=file)
    assert await kept(site, hers)
    digest = hers.submission.calibration_data
    for named, cause in ((digest, "is not among"), (str(file), "opens no file")):
        for route, fields in (
            ("/models/submit", {"calibration_data": named}),
            ("/sweeps", {"sweep": {"calibration_data": [None, named]}}),
        ):
            answer = await site.bob.send("POST", route, {"model_repo": "org/b"} | fields)
            assert answer.refusal == (400, "no_calibration_data")
            assert cause in answer.message
    assert await site.bob.get("/models/") == {}
    for query, body, refusal in (
        ("?developer_uid=alice", {"texts": ["a"]}, (403, "forbidden")),
        ("", {"texts": ["a" * MOST_DATA_BYTES]}, (413, "too_large")),
        ("", {}, (400, "bad_request")),
        ("", {"conversations": [{"messages": [{"role": "king"}]}]}, (400, "bad_request")),
    ):
        assert (await site.bob.send("POST", f"/calibration-data{query}", body)).refusal == refusal


async def test_the_data_that_its_owner_used_longest_ago_gives_way(yard, monkeypatch):
    monkeypatch.setattr(calibration_data, "MOST_KEPT", 2)
    hers, his = [await KeptData.open(yard.state.link, name) for name in ("alice", "bob")]
    a, b, c = (CalibrationData(texts=[text]) for text in "abc")
    for owner, data in ((his, b), (hers, a), (hers, b)):
        await owner.keep(data)
    await hers.use(a.digest)
    await hers.keep(c)
    assert [await hers.use(a.digest), await hers.use(c.digest), await his.use(b.digest)] == [
        a,
        c,
        b,
    ]
    with pytest.raises(PermanentError, match="Submit with its file again"):
        await hers.use(b.digest)


def test_mistakes_are_found_before_anything_is_sent(file):
    for fields in ({"calibrate": True}, {"calibration_data": file}):
        with pytest.raises(PermanentError, match="none cannot be calibrated: only w4a16 and w8a8"):
            make_submission("org/a", {"scheme": "none"} | fields)
    with pytest.raises(PermanentError, match=r"calibrate=true\] cannot be submitted. The scheme"):
        make_sweep("org/a", {"sweep": {"scheme": ["w8a8", "fp8"], "calibrate": [False, True]}})
    with pytest.raises(PermanentError, match=r"There is no file /.*/dta\.jsonl"):
        make_submission("org/a", {"calibration_data": "dta.jsonl"})


def test_a_submission_file_names_its_data_from_where_it_is(file, monkeypatch):
    file.with_name("it.yaml").write_text("model_repo: org/a\nCalibration Data: data.jsonl")
    monkeypatch.chdir("/")
    assert make_submission(file.with_name("it.yaml"), {}).calibration_data == str(file)


async def test_the_operators_resubmission_is_not_the_developers_nor_has_her_data(
    site, client, file, caplog
):
    data = await KeptData.open(site.yard.state.link, "alice")
    digest = await data.keep(read_calibration_data(file)[0])
    await site.alice.post("/models/submit", {"model_repo": "org/a", "calibration_data": digest})
    for record in (
        await client.resubmit("org-a_v1"),
        *await client.resubmit_sweep("org-a_v1", {"top_k": [3]}),
        *await submit_candidates(client, ["org-a_v1"], {"generation_params": {"top_k": 4}}),
    ):
        assert (record.developer_uid, record.is_internal_developer) == (None, False)
        assert (record.submission.calibration_data, record.submission.calibrate) == (None, True)
    assert caplog.text.count("kept for alice alone") == 3
    hers = await client.resubmit("org-a_v1", developer_uid="alice")
    assert (hers.developer_uid, hers.submission.calibration_data) == ("alice", digest)
