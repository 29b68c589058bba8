import math

import pytest
import torch

from modelyard.services.predictor.sampling import Sampling, candidates, penalize, sample

PROBABILITIES = [0.1, 0.4, 0.05, 0.25, 0.2]


def by_definition(logits, sampling):
    """The distribution that the parameters describe, in plain Python."""
    weights = {t: math.exp(logit / sampling.temperature) for t, logit in enumerate(logits)}
    floor = sampling.min_p * max(weights.values())
    ranked = sorted((t for t in weights if weights[t] >= floor), key=weights.get, reverse=True)
    if sampling.top_k > 0:
        ranked = ranked[: sampling.top_k]
    total, mass, kept = sum(weights[t] for t in ranked), 0, {}
    for token in ranked:
        if mass < sampling.top_p * total:
            kept[token] = weights[token]
            mass += weights[token]
    return torch.tensor([kept.get(token, 0) / mass for token in weights])


@pytest.mark.parametrize(
    ("sampling", "possible"),
    [
        (Sampling(), {0, 1, 2, 3, 4}),
        (Sampling(temperature=0.5), {0, 1, 2, 3, 4}),
        (Sampling(temperature=3, top_k=-1), {0, 1, 2, 3, 4}),
        (Sampling(top_k=99), {0, 1, 2, 3, 4}),
        (Sampling(top_k=2), {1, 3}),
        (Sampling(top_p=0.7), {1, 3, 4}),
        (Sampling(top_p=1e-9), {1}),
        (Sampling(min_p=0.2), {0, 1, 3, 4}),
        (Sampling(min_p=1), {1}),
        (Sampling(temperature=0.5, min_p=0.2), {1, 3, 4}),
        (Sampling(top_k=3, top_p=0.7), {1, 3}),
    ],
    ids=str,
)
def test_draws_follow_the_defined_distribution(sampling, possible):
    logits, draws = torch.tensor(PROBABILITIES).log() + 3, 6000
    tokens = sample(logits.repeat(draws, 1), sampling, [torch.Generator().manual_seed(0)] * draws)
    assert set(tokens.tolist()) == possible
    seen = tokens.bincount(minlength=5) / draws
    torch.testing.assert_close(seen, by_definition(logits.tolist(), sampling), atol=0.02, rtol=0)


@pytest.mark.parametrize("spread", [0.5, 6], ids=["wide nucleus", "narrow nucleus"])
def test_top_p_is_exact_in_a_large_vocabulary(spread):
    logits = spread * torch.randn(2, 3000, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(temperature=0.9, top_p=0.9)
    scores, ids = candidates(logits, sampling)
    found = torch.zeros_like(logits).scatter_(1, ids, scores.softmax(dim=1))
    expected = torch.stack([by_definition(row, sampling) for row in logits.tolist()])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("temperature", [0, 1e-300])
def test_no_temperature_takes_the_likeliest_token(temperature):
    logits = torch.tensor([PROBABILITIES, PROBABILITIES[::-1]]).log()
    assert sample(logits, Sampling(temperature), [torch.Generator()] * 2).tolist() == [1, 3]


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [
        ({"repetition": 2}, [[2, -8, 2, -4, 4], [2, -4, 4, -8, 2]]),
        ({"frequency": 0.5}, [[4, -4.5, 3, -4, 4], [4, -4, 4, -5, 3.5]]),
        ({"presence": -1}, [[4, -3, 5, -4, 4], [4, -4, 4, -3, 5]]),
        (
            {"repetition": 2, "frequency": 1, "presence": 1},
            [[2, -10, -1, -4, 4], [2, -4, 4, -11, 0]],
        ),
    ],
    ids=str,
)
def test_only_the_repetition_penalty_counts_the_prompt(penalty, expected):
    logits = torch.tensor([4.0, -4, 4, -4, 4]).repeat(2, 1)
    off = {"repetition": 1, "frequency": 0, "presence": 0}
    penalize(logits, [0, 0], [[2, 1, 2], [3, 3, 4]], **off | penalty)
    assert logits.tolist() == expected
