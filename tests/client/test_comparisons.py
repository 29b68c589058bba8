"""Comparisons over both transports, and whose they are."""

import json

import pytest

from modelyard import Client, ModelyardError
from tests.scorer.contest import Contest


@pytest.fixture
async def contest(site):
    async with Contest(site.yard) as contest:
        for name, quality in {"poor": 1, "good": 9}.items():
            await contest.deploy(name, quality, developer_uid="alice")
        yield contest


async def test_a_file_is_compared_on_followed_voted_in_and_reported(contest, client, tmp_path):
    await contest.yard.start("scorer")
    rows = [{"prompt": f"Question {n}?", "answer_key": n} for n in range(9)]
    (data := tmp_path / "asks.jsonl").write_text("".join(f"{json.dumps(it)}\n" for it in rows))
    asked = {"data": data, "rows": 5, "judge": contest.judge_url, "judge_key": "sesame"}
    ended = await client.compare("poor", "good", wait=True, **asked)
    assert (ended.status, ended.examples, ended.rows[0].submission_id) == ("done", 5, "good")
    assert ended.notes[0].startswith("5 of its 9 rows were drawn.")
    assert {key for _, key in contest.judged} == {"Bearer sesame"}
    assert await client.comparisons("good") == [ended]
    assert len((await client.report(ended.comparison_id)).samples) == 5

    mine = await client.compare("poor", "good", data=data, judge="me", wait=True)
    assert mine.status == "voting"
    ballot = (await client.ballot(name := mine.comparison_id)).ballot
    assert (await client.vote(name, ballot.ballot_id, "tie")).votes == 1
    await client.conclude_comparison(name)
    *_, last = [each async for each in client.watch_comparison(name)]
    assert (last.status, last.judging.pairs) == ("done", 1)
    assert (await client.cancel_comparison(name)).status == "done"
    with pytest.raises(ModelyardError, match="There is no comparison cmp-1"):
        await client.comparison("cmp-1")


async def test_a_comparison_is_its_developers_alone(contest, site):
    body = {"submission_ids": ["poor", "good"]}
    name = (await site.alice.post("/comparisons", body))["comparison_id"]
    assert (await site.bob.send("POST", "/comparisons", body)).refusal == (403, "forbidden")
    assert await site.bob.get("/comparisons") == {"comparisons": []}
    assert (await site.admin.get(f"/comparisons/{name}"))["status"] == "queued"

    async with Client(url=site.url, key=site.alice.key) as alice:
        for judge in (contest.judge_url, "/a/folder"):
            with pytest.raises(ModelyardError, match="operator"):
                await alice.compare("poor", "good", judge=judge)
        for judge in ("me", "org/one", "org/two"):
            await alice.compare("poor", "good", judge=judge)
        with pytest.raises(ModelyardError, match="4 of yours are at work"):
            await alice.compare("poor")
        await alice.cancel_comparison(name)
    url, _ = await site.start_gateway(compare_judge_urls=[contest.judge_url + "/"])
    await site.alice.at(url).post("/comparisons", body | {"judge": {"name": contest.judge_url}})
