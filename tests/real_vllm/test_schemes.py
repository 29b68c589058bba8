"""Each scheme of the quantizer loads in vLLM, and answers there as it does in the predictor."""

from statistics import fmean

import pytest

from modelyard.schemas.artifact import MANIFEST_NAME, Manifest
from tests.predictor.harness import Stepper, quantize, some_tokens
from tests.quantizer.calibration.calibrated import calibrate
from tests.real_vllm.servers import start_vllm
from tests.tiny_models import build_model, build_seeing_model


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
    compare(await quantize(source, scheme, tmp_path / "store"), tolerance)


async def test_vllm_serves_the_calibrated_text_of_a_model_that_keeps_its_tower(tmp_path):
    source = build_seeing_model(tmp_path / "source", "gemma3", "gemma3_text")
    assert (await calibrate(source, tmp_path / "artifact")).calibration
    compare(tmp_path / "artifact", 0.04)


async def test_vllm_serves_smoothed_weights(tmp_path):
    source = build_model(tmp_path / "source", "qwen2")
    assert (await calibrate(source, tmp_path / "artifact", "w8a8")).calibration
    compare(tmp_path / "artifact", 0.06)


async def test_vllm_serves_a_decoder_that_has_left_its_tower_with_the_context_of_yarn(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 8.0, "rope_theta": 1e4}
    text = {"max_position_embeddings": 64, "rope_parameters": yarn}
    source = build_seeing_model(tmp_path / "source", "mistral3", "mistral", **text)
    compare(await quantize(source, "w4a16", tmp_path / "store"), 0.04)


def compare(artifact, tolerance):
    facts = Manifest.model_validate_json((artifact / MANIFEST_NAME).read_bytes()).model
    prompts = [some_tokens(length, seed=length) for length in (3, 40, 150)]
    greedy = {"temperature": 0, "logprobs": 1, "ignore_eos": True, "return_token_ids": True}
    with start_vllm(artifact, facts=facts) as vllm:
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
