import asyncio

import pytest

from modelyard.errors import PermanentError
from modelyard.state.requests import Requests


def sweep(size, **fields):
    return {"model_repo": "org/new", "sweep": {"top_k": list(range(size))}} | fields


@pytest.fixture(autouse=True)
async def _intake(site):
    await site.start_intake()


async def test_a_developers_sweep_is_theirs_and_is_listed_by_its_id(site):
    await site.alice.post("/models/submit", {"model_repo": "org/other"})
    made = await site.alice.post("/sweeps", sweep(2, adapter="merge", alone=True))
    assert [
        (r["model_name"], r["developer_uid"], r["is_internal_developer"], r["submission"]["alone"])
        for r in made["records"]
    ] == [(f"new [top_k={k}]", "alice", False, True) for k in (0, 1)]
    path = f"/records?sweep_id={made['sweep_id']}"
    assert (await site.alice.get(path))["records"] == made["records"][::-1]
    assert (await site.bob.get(path))["total"] == 0


async def test_a_refused_sweep_starts_nothing(site, tmp_path):
    await site.bob.post("/models/submit", {"model_repo": "org/his", "submission_id": "try-2"})
    folders = {"reward_repo": ["org/judge", str(tmp_path)]}
    for body, code, cause in [
        (sweep(65), "bad_submission", "limit is 64"),
        (sweep(0, sweep={"top_p": [0.5, 3]}), "bad_submission", "top_p should be less"),
        (sweep(11), "quota_reached", "a sweep of 11 is 1 too many"),
        (sweep(0, sweep=folders), "forbidden", "folder of the server"),
        (sweep(2, developer_uid="bob"), "forbidden", "submits as alice"),
        (sweep(2, submission_id="try"), "forbidden", "try-2"),
    ]:
        answer = await site.alice.send("POST", "/sweeps", body)
        assert (answer.refusal[1], cause in answer.message) == (code, True), answer.message
    assert "/sweeps" in (await site.alice.send("POST", "/models/submit", sweep(2))).message
    assert await site.yard.subjects() == ["submission.created"]


async def test_of_sweeps_that_race_for_the_quota_one_gets_all_its_places(site):
    carol = await site.new_key("carol", live_models=5)
    callers = [carol, carol.at((await site.start_gateway())[0])] * 2
    answers = await asyncio.gather(*(each.send("POST", "/sweeps", sweep(3)) for each in callers))
    assert sorted(answer.status for answer in answers) == [200, 403, 403, 403]
    assert len(await site.yard.events("submission.created")) == 3


async def test_a_sweep_that_is_cut_short_says_where_and_frees_its_other_places(site, monkeypatch):
    carol, submit = await site.new_key("carol", live_models=3), Requests.submit

    async def refusing_the_second(self, member, token):
        if member.submission_id == "try-2":
            raise PermanentError("rejected", "No.")
        return await submit(self, member, token)

    with monkeypatch.context() as patch:
        patch.setattr(Requests, "submit", refusing_the_second)
        answer = await carol.send("POST", "/sweeps", sweep(3, submission_id="try"))
    assert answer.message == "No. sweep-try stopped at member 2 of 3."
    assert len((await carol.post("/sweeps", sweep(2)))["records"]) == 2
