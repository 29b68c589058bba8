import asyncio
import contextlib
import json
import threading

import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file

from modelyard.errors import PermanentError
from modelyard.inference.rewards import SUBJECT
from modelyard.schemas.prompting import Conversation, Formatter, Message
from modelyard.services.scorer import rewards as rewards_module
from modelyard.services.scorer.fetching import fetch
from modelyard.services.scorer.loading import load_reward_model
from modelyard.services.scorer.rewards import Rewards
from modelyard.settings import Settings
from tests.hub_standin import HubStandin
from tests.records import deployed
from tests.scorer.parts import ID, build_classifier, deploy, moderation_server
from tests.vllm_standin import Sample, VllmStandin
from tests.waiting import eventually

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"
ASKED = Conversation(chat_history=[Message(sender="user", message=QUESTION)])
LIKELY, BEST = "I like turnips.", "Paris is the capital of France."
SAMPLES = [Sample(LIKELY, -1), Sample("", -0.1), Sample(BEST, -3)]


async def rank(folder, replies, formatter=None, conversation=ASKED):
    model = await load_reward_model(str(folder), Settings(), trusted=True)
    return model.rank(conversation, formatter, replies, threading.Event())


async def test_the_real_reward_model_ranks_a_chat_while_a_score_is_running(yard):
    async with moderation_server() as judge, VllmStandin(reply=SAMPLES) as server:
        given = {"judge": "moderation", "judge_url": judge.url}
        await yard.start("scorer", default_reward_repo=CROSS_ENCODER, **given)
        server.latency = lambda _, body: 600 if "seed" in body else 0  # only the score seeds
        await deploy(yard, server.endpoint, "score", best_of=3)
        await eventually(lambda: logged(yard, "reward model is ready"), 200)
        reply = await yard.client.chat(ID, QUESTION)
        assert (await yard.state.records.get(ID)).run_of("score").state == "running"
    assert (reply.ranked_by, reply.ranking_note) == ("reward", None)
    assert [each.text for each in reply.candidates] == [BEST, LIKELY, ""]
    assert reply.reward_input.endswith(f"You: {QUESTION}\nBot: {BEST}")


async def logged(yard, text):
    return any(text in line for line in await yard.log(ID))


async def test_chat_falls_back_and_says_so_if_the_scorer_is_down_or_late(yard):
    async with VllmStandin(reply=SAMPLES) as server:
        await deploy(yard, server.endpoint, best_of=3, reward_repo="org/reward")
        down = await yard.client.chat(ID, QUESTION)
        await yard.state.link.nats.subscribe(SUBJECT)  # takes requests and never answers
        await yard.state.link.nats.flush()
        hasty = yard.settings.model_copy(update={"reward_timeout_seconds": 0.05})
        async with type(yard.client)(settings=hasty) as client:
            huge = Conversation(chat_history=[Message(sender="user", message="é" * 2**20)])
            late = await client.chat(ID, huge)
    assert {(reply.text, reply.ranked_by) for reply in (down, late)} == {(LIKELY, "logprob")}
    assert "No scorer is running" in down.ranking_note
    assert "did not answer within 0.05 s" in late.ranking_note


async def test_a_reward_repo_that_is_refused_is_told_in_the_log_and_with_each_reply(yard, tmp_path):
    await yard.start("scorer")
    async with VllmStandin(reply=SAMPLES) as server:
        outsider = {"reward_repo": str(build_classifier(tmp_path / "m")), "best_of": 3}
        await deploy(yard, server.endpoint, is_internal_developer=False, **outsider)
        await eventually(lambda: logged(yard, "only the operator may name a folder"))
        reply = await yard.client.chat(ID, QUESTION)
    assert (reply.text, "only the operator" in reply.ranking_note) == (LIKELY, True)


async def test_the_record_says_while_its_reward_model_cannot_be_loaded(yard, tmp_path, monkeypatch):
    monkeypatch.setattr("modelyard.services.scorer.rewards._FAILURE_KEPT_SECONDS", 0)
    await yard.start("scorer")
    async with VllmStandin(reply=SAMPLES) as server:
        await deploy(yard, server.endpoint, best_of=3, reward_repo=str(tmp_path / "late"))
        await yard.until(ID, lambda record: "cannot be used" in (record.reward_error or ""))
        build_classifier(tmp_path / "late")

        async def is_cleared():
            await yard.client.chat(ID, QUESTION)
            return (await yard.client.status(ID)).reward_error is None

        await eventually(is_cleared)


async def test_rewards_equal_plain_transformers_on_the_formatters_text(tmp_path):
    build_classifier(tmp_path, ("bad", "good"), pad_token_id=4)
    formatter = Formatter(memory_template="", prompt_template="", user_template="{message}</s>")
    ranking = await rank(tmp_path, [LIKELY, BEST], formatter)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    texts = [f"{QUESTION}</s>Bot: {reply}" for reply in (LIKELY, BEST)]
    logits = [model(**tokenizer(text, return_tensors="pt")).logits[0].tolist() for text in texts]
    assert ranking.rewards == pytest.approx([good - bad for bad, good in logits], abs=1e-3)
    assert ranking.best_input == texts[ranking.rewards.index(max(ranking.rewards))]


async def test_a_chat_template_is_used_and_a_long_conversation_keeps_its_end(tmp_path):
    build_classifier(tmp_path, template=True)
    long = Conversation(chat_history=ASKED.chat_history * 100)
    ranking = await rank(tmp_path, [BEST], conversation=long)
    assert ranking.best_input.endswith(f"France?<|im_end|>\n<|im_start|>assistant\n{BEST}")
    assert ranking.best_input.count(QUESTION) < 10


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


async def test_a_pickle_of_tensors_loads_and_one_with_code_runs_nothing(tmp_path):
    expected = await rank(build_classifier(tmp_path), [BEST])
    weights = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    assert (await rank(tmp_path, [BEST])).rewards == pytest.approx(expected.rewards, abs=1e-4)
    torch.save(weights | {"x": Payload(tmp_path / "ran")}, tmp_path / "pytorch_model.bin")
    with pytest.raises(PermanentError, match="cannot load"):
        await rank(tmp_path, [BEST])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "its own code"),
        ({"transformers_weights": "../other.safetensors"}, "transformers_weights"),
        ({"hidden_size": 2**16}, "fewer than its config"),
    ],
)
async def test_a_config_that_asks_for_more_than_data_is_refused(tmp_path, changes, cause):
    file = build_classifier(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(PermanentError, match=cause):
        await rank(tmp_path, [BEST])


async def test_a_language_model_is_no_reward_model(tiny_llama):
    with pytest.raises(PermanentError, match=r"no trained sequence classifier.*score\.weight"):
        await rank(tiny_llama, [BEST])


@pytest.mark.parametrize(("gated", "cause"), [(False, "private"), (True, "gated")])
def test_the_operators_token_is_not_used_for_an_outsider(tmp_path, monkeypatch, gated, cause):
    with HubStandin() as hub:
        hub.publish("org/reward", build_classifier(tmp_path), token="secret", gated=gated)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setenv("HF_TOKEN", "secret")
        with pytest.raises(PermanentError, match=cause):
            fetch("org/reward", trusted=False)
        with pytest.raises(PermanentError, match="the limit is"):  # so the operator does get in
            fetch("org/reward", trusted=True, max_bytes=1)


def test_a_reward_model_over_the_limit_is_not_downloaded():
    with pytest.raises(PermanentError, match="the limit is 1 MB"):
        fetch(CROSS_ENCODER, trusted=False, max_bytes=1e6)


async def test_only_so_many_models_stay_loaded_and_chats_share_one_load(tmp_path, monkeypatch):
    loads = []

    async def counted(repo, settings, *, trusted):
        loads.append(repo)
        return await load_reward_model(repo, settings, trusted=trusted)

    monkeypatch.setattr(rewards_module, "load_reward_model", counted)
    a, b, c = (deployed(reward_repo=str(build_classifier(tmp_path / name))) for name in "abc")
    async with contextlib.aclosing(Rewards(Settings(reward_models_kept=2))) as rewards:
        await asyncio.gather(*(rewards.rank(a, ASKED, [BEST]) for _ in range(3)))
        for record in (b, a, c):
            await rewards.rank(record, ASKED, [BEST])
        assert [rewards.is_loaded(record) for record in (a, b, c)] == [True, False, True]
    assert len(loads) == 3
