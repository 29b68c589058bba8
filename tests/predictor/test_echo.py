from dataclasses import replace

import pytest
import torch

from tests.predictor.harness import Stepper, plain_model, quantize, some_tokens
from tests.predictor.test_adapters import EACH_PASS, attach, build_case, made_by_peft
from tests.tiny_models import build_model

SCORED = {"echo": True, "logprobs": 2, "max_tokens": 0, "return_tokens_as_token_ids": True}


def assert_scored_as(plain, call, tokens):
    expected = plain(torch.tensor([tokens])).logits[0, :-1].log_softmax(dim=1)
    own = expected[range(len(expected)), tokens[1:]].tolist()
    for choice in call.choices:
        first, *found = choice["logprobs"]["token_logprobs"]
        assert (first, found) == (None, pytest.approx(own, abs=2e-4))
        assert sum(found) == pytest.approx(sum(own), abs=1e-3)
        for top, row in zip(choice["logprobs"]["top_logprobs"][1:], expected, strict=True):
            for value, id_ in zip(*row.topk(2), strict=True):
                assert top[f"token_id:{id_}"] == pytest.approx(float(value), abs=2e-4)


def scoring_at_most(rows, stepper):
    """Return the list of how many rows of logits each step will have."""
    stepper.model.fit = replace(stepper.model.fit, step_scores=rows)
    forward, heights = stepper.model.forward, []

    def measured(feeds):
        heights.append(len(logits := forward(feeds)))
        return logits

    stepper.model.forward = measured
    return heights


@pytest.mark.parametrize("case", [*EACH_PASS, "granite", "phi3-longrope", "mamba", "openai-gpt"])
def test_a_prompt_is_scored_in_chunks_as_a_plain_pass_scores_it(case, tmp_path):
    folder, prompt = build_case(case, tmp_path), some_tokens(45)
    stepper = Stepper(folder)
    stepper.complete(prompt[:20], max_tokens=1)  # a prefix that must not be skipped
    heights = scoring_at_most(11, stepper)
    assert_scored_as(plain_model(folder), stepper.complete(prompt, n=2, **SCORED), prompt)
    assert heights == [11, 11, 11, 11, 1]


@pytest.mark.parametrize("case", [*EACH_PASS, "mamba"])
def test_what_is_not_to_be_scored_gets_no_logits_and_may_come_from_the_cache(case, tmp_path):
    stepper, prompt = Stepper(build_case(case, tmp_path)), some_tokens(45)
    whole = stepper.complete(prompt, **SCORED).choices[0]["logprobs"]["token_logprobs"]
    heights = scoring_at_most(11, stepper)
    for cached in (True, False):
        if not cached:
            stepper.model._prefixes._entries.clear()
        call = stepper.complete(prompt, score_from=30, **SCORED)
        found = call.choices[0]["logprobs"]["token_logprobs"]
        assert found == [None] * 30 + [pytest.approx(it, abs=2e-4) for it in whole[30:]]
        is_divisible = "shared cache" in str(stepper.model)
        assert call.jobs[0].reused == 29 * (cached and is_divisible)
    assert sum(heights) == 2 * 16


@pytest.mark.parametrize("case", EACH_PASS)
def test_one_step_scores_prompts_for_an_adapter_and_the_base_beside_a_reply(case, tmp_path):
    base, prompt = build_case(case, tmp_path), some_tokens(30)
    tuned, stepper = made_by_peft(base, tmp_path / "lora"), Stepper(base, adapters=tmp_path)
    adapter = attach(stepper.model, tmp_path / "lora")
    talker = stepper.submit(prompt, **SCORED | {"max_tokens": 4, "seed": 0})
    stepper.engine.step()
    calls = [stepper.submit(prompt, each, **SCORED) for each in (adapter, None)]
    stepper.engine.step()
    assert all(call.deltas for call in calls)
    stepper.finish()
    assert_scored_as(tuned, calls[0], prompt)
    assert_scored_as(plain_model(base), calls[1], prompt)
    assert_scored_as(plain_model(base), talker, prompt + talker.tokens[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
async def test_an_unquantized_artifact_scores_as_its_source_does_in_float32(dtype, tmp_path):
    source, prompt = build_model(tmp_path / "source", dtype=dtype), some_tokens(300)
    stepper = Stepper(await quantize(source, "none", tmp_path))
    assert_scored_as(plain_model(source), stepper.complete(prompt, **SCORED), prompt)


def test_no_top_k_is_computed_for_logprobs_0(llama, monkeypatch):
    stepper = Stepper(llama)
    monkeypatch.setattr(torch.Tensor, "topk", None)
    [choice] = stepper.complete(some_tokens(9), **SCORED | {"logprobs": 0}).choices
    assert [len(top) for top in choice["logprobs"]["top_logprobs"][1:]] == [1] * 8


@pytest.mark.parametrize("length", [1, 64])
def test_a_scored_prompt_may_be_one_token_or_the_whole_context(llama, length):
    [choice] = Stepper(llama, max_model_len=64).complete(some_tokens(length), **SCORED).choices
    assert (len(choice["logprobs"]["tokens"]), choice["token_ids"]) == (length, [])
