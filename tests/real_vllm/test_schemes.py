"""Each scheme of the quantizer loads in vLLM, and answers there as it does in the predictor."""

from statistics import fmean

import pytest

from tests.predictor.harness import Stepper, quantize, some_tokens
from tests.real_vllm.servers import start_vllm
from tests.tiny_models import build_model


# vLLM computes in bfloat16, and for w8a8 and fp8 it rounds the activations to 8 bits as well.
@pytest.mark.parametrize(
    ("scheme", "architecture", "tolerance"),
    [
        ("none", "gemma3_text", 0.01),
        ("w8a8", "qwen2", 0.06),
        ("fp8", "qwen3", 0.15),
        ("w4a16", "mistral", 0.04),
    ],
)
async def test_vllm_answers_like_the_predictor(scheme, architecture, tolerance, tmp_path):
    source = build_model(tmp_path / "source", architecture)
    artifact = await quantize(source, scheme, tmp_path / "store")
    prompts = [some_tokens(length, seed=length) for length in (3, 40, 150)]
    greedy = {"temperature": 0, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}
    with start_vllm(artifact) as vllm:
        choices = vllm.complete(prompt=prompts, max_tokens=12, **greedy)["choices"]

    # One near-tie would part two greedy texts, so the predictor is led along vLLM's.
    predictor, gaps, regrets = Stepper(artifact), [], []
    for prompt, choice in zip(prompts, choices, strict=True):
        tokens = choice["token_ids"]
        for at, logprob in enumerate(choice["logprobs"]["token_logprobs"]):
            forced = greedy | {"max_tokens": 1, "logit_bias": {tokens[at]: 100}}
            [delta] = predictor.complete(prompt + tokens[:at], **forced).deltas
            gaps.append(abs(delta.logprobs.logprob - logprob))
            regrets.append(max(delta.logprobs.top.values()) - delta.logprobs.logprob)
    assert len(gaps) == 36
    assert fmean(gaps) < tolerance, "the log-probabilities differ"
    assert fmean(regrets) < tolerance, "the predictor would choose other tokens"
