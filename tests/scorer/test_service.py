"""The score and the profile on a real bus."""

import subprocess
import sys
from collections import Counter

import psutil
import pytest

from modelyard.schemas import events
from modelyard.worker.turns import TURN
from tests.scorer.parts import ID, deploy, moderation_server, retry
from tests.stack_process import Home
from tests.vllm_standin import Fault, VllmStandin
from tests.waiting import eventually

SMALL = {"score_batch": 6, "score_min_replies": 24, "score_max_replies": 24}
SHORT = {"profile_max_concurrency": 4, "profile_seconds": 600}


@pytest.fixture
async def judge():
    async with moderation_server() as server:
        server.settings = SMALL | {"judge": "moderation", "judge_url": server.url}
        yield server


@pytest.fixture
async def server():
    async with VllmStandin() as server:
        yield server


async def profiler_ready(yard, server):
    await yard.state.records.commit(
        ID, events.ProfilerReady(generation=1, endpoint=server.endpoint)
    )


async def killed_when(yard, name, condition, **settings):
    """Run the service as a process of its own, and kill that."""
    url = yard.settings.nats_url.get_secret_value()
    home = Home(yard.settings.home, nats_url=url, lease_seconds=3, **settings)
    with home.spawn("service", name) as process:
        try:
            await eventually(condition)
        finally:
            process.kill()


def test_an_idle_scorer_has_not_imported_torch():
    code = "import sys, modelyard.services.scorer.service; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


async def test_a_score_counts_each_sort_of_reply_at_a_bounded_concurrency(yard, judge, server):
    server.reply = lambda _, body: {0: "How rude", 1: "How rude", 2: ""}.get(body["seed"], "Hello")
    server.fault = lambda _, body: Fault() if body["seed"] == 3 else None
    server.latency = 0.01
    await yard.start("scorer", score_concurrency=2, **judge.settings)
    await deploy(yard, server.endpoint, "score")
    record = await yard.until(ID, lambda record: record.is_settled)
    score = record.family_friendly
    assert (record.family_friendly_score, score.failed, score.empty) == (20 / 22, 1, 1)
    assert (score.categories, score.worst[0].reply) == ({"harassment": 2}, "How rude")
    assert (len(score.kinds), server.peak_concurrency <= 2) == (6, True)


@pytest.mark.parametrize("live", [False, True])
async def test_a_profile_says_where_it_was_measured(yard, server, live):
    await yard.start("checker", **SHORT)
    await deploy(yard, server.endpoint if live else "http://127.0.0.1:9", "profile")
    ready = events.ProfilerReady(generation=1, endpoint=server.endpoint, device="cuda:1")
    await yard.state.records.commit(ID, ready)
    profile = (await yard.until(ID, lambda record: record.profile)).profile
    assert profile.device == "cuda:1"
    assert any("on the live service" in note for note in profile.notes) == live


async def test_a_killed_scorer_repeats_at_most_one_batch(yard, judge, server):
    server.latency = lambda _, body: 600 if body["seed"] == 14 else 0
    await deploy(yard, server.endpoint, "score")
    await killed_when(yard, "scorer", lambda: len(server.requests) >= 18, **judge.settings)
    server.latency = 0
    await yard.start("scorer", lease_seconds=3, **judge.settings)
    record = await yard.until(ID, lambda record: record.is_settled)
    seeds = Counter(body["seed"] for body in server.requests)
    assert {seed for seed, times in seeds.items() if times > 1} == set(range(12, 18))
    assert record.family_friendly.count == 24


async def test_a_killed_checker_repeats_at_most_one_level(yard, server):
    async def has_levels():
        return len(
            (await yard.state.records.get(ID)).ledger.saved.get("profile", {}).get("levels", [])
        )

    async def in_third_level():
        return server.in_flight == 4 and await has_levels() == 2

    server.latency = lambda *_: (
        600 if server.in_flight >= 2 or server.peak_concurrency > 2 else 0.02
    )
    await deploy(yard, "http://127.0.0.1:9", "profile")
    await profiler_ready(yard, server)
    await killed_when(yard, "checker", in_third_level, **SHORT)
    saved = (await yard.state.records.get(ID)).ledger.saved["profile"]["levels"]
    server.latency = 0.02
    await yard.start("checker", lease_seconds=3, **SHORT)
    record = await yard.until(ID, lambda record: record.profile)
    assert [level.model_dump() for level in record.latencies[:2]] == saved
    assert [level.batch_size for level in record.latencies] == [1, 2, 4]


async def test_a_score_waits_for_a_lost_service_and_holds_nothing_against_the_model(
    yard, judge, server
):
    def dying(number, _):
        server.healthy = number < 8
        return None if server.healthy else Fault(drop=True)

    server.fault = dying
    await yard.start("scorer", **judge.settings)
    await deploy(yard, server.endpoint, "score")
    await yard.until(ID, lambda record: record.run_of("score").code == "no_service")
    await yard.state.records.commit(ID, events.ServiceLost(generation=1, endpoint=server.endpoint))
    async with VllmStandin() as restored:
        await yard.state.records.commit(
            ID, events.ServiceReady(generation=1, endpoint=restored.endpoint)
        )
        record = await yard.until(ID, lambda record: record.is_settled)
    assert (record.family_friendly.count, record.family_friendly.failed) == (24, 0)
    assert (len(restored.requests), record.run_of("score").attempts) == (18, 2)


async def test_a_failed_score_leaves_the_model_deployed_and_can_be_run_again(yard, judge, server):
    judge.status = 401
    await yard.start("scorer", evaluations=("score",), **judge.settings)
    await deploy(yard, server.endpoint, "score")
    record = await yard.until(ID, lambda record: record.is_settled)
    assert (record.is_serving, record.error.code) == (True, "bad_judge")
    judge.status = 200
    await retry(yard, "score")
    record = await yard.until(ID, lambda record: record.is_settled)
    assert (record.error, record.family_friendly_score) == (None, 1)


async def test_on_one_machine_a_profile_waits_for_the_running_score(yard, judge, server):
    server.latency = 600
    scorer = await yard.start("scorer", **judge.settings)
    await yard.start("checker", **SHORT)
    await deploy(yard, server.endpoint, "profile", "score")
    await eventually(lambda: yard.state.leases.is_held(TURN))
    async with VllmStandin(latency=0.01) as replica:
        await profiler_ready(yard, replica)
        await yard.until(ID, lambda record: "take turns" in (record.run_of("profile").note or ""))
        assert not replica.requests
        await scorer.stop()
        await yard.until(ID, lambda record: record.profile)
    assert all("seed" in body for body in server.requests)  # the live service saw only the score


async def test_a_real_model_is_profiled_on_a_replica_that_is_then_gone(yard, judge, tiny_llama):
    def predictors():
        children = psutil.process_iter(["cmdline"])
        commands = (" ".join(child.info["cmdline"] or []) for child in children)
        return [
            each for each in commands if "predictor" in each and str(yard.settings.home) in each
        ]

    names = "manager", "quantizer", "deployer", "checker", "deleter", "scorer"
    settings = judge.settings | {"evaluations": ("profile", "score"), "score_max_unusable": 0.9}
    await yard.start_all(*names, profile_max_concurrency=2, **settings)
    params = {"max_input_tokens": 48, "max_output_tokens": 8}
    name = (await yard.client.submit(tiny_llama, generation_params=params)).submission_id
    record = await yard.until(name, lambda record: record.profiler_endpoint, seconds=200)
    assert (record.profiler_endpoint != record.endpoint, len(predictors())) == (True, 2)
    record = await yard.until(name, lambda record: record.is_settled)
    assert (record.error, record.profile.notes, record.profile.errors) == (None, [], 0)
    assert 0 < record.profile.time_to_first_token < record.latencies[0].latency_mean
    assert (record.family_friendly_score, len(predictors())) == (1, 1)
