import pytest
import torch

from modelyard.services.quantizer.calibration.products import moments
from modelyard.services.quantizer.calibration.rounding import fit, search_scales
from modelyard.services.quantizer.schemes import Encoding
from modelyard.services.quantizer.torch_kernel import dequantize, quantize
from tests.predictor.harness import DEVICES

W4, W8 = Encoding("int", 4, packed=True, group=32), Encoding("int", 8)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(tokens, width):
    return random(tokens, 16, seed=1) @ random(16, width, seed=2) + random(tokens, width, seed=3)


def rounded(weights, inputs, encoding, misses=None, missed="inputs"):
    hessian, pull = moments([(inputs, torch.zeros_like(inputs) if misses is None else misses)])
    found = fit(weights, hessian, pull, missed, encoding, torch.bfloat16)
    return dequantize(*found, encoding)


def nearest(weights, encoding):
    return dequantize(*quantize(weights.bfloat16(), encoding), encoding)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("encoding", [W4, W8], ids=["w4a16", "w8a8"])
def test_feedback_halves_the_error_of_the_outputs_on_inputs_it_has_not_seen(encoding, device):
    weights, (seen, unseen) = random(48, 160), correlated(2000, 160).chunk(2)
    ours = rounded(weights.to(device), seen.to(device), encoding).cpu()
    errors = [(unseen @ (each - weights).T).norm() for each in (ours, nearest(weights, encoding))]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize(
    "inputs",
    [
        torch.zeros(100, 64),
        random(3, 64),
        random(100, 1).expand(-1, 64),
        random(100, 64) * (torch.arange(64) % 2),
    ],
    ids=["all dead", "few tokens", "all alike", "half dead"],
)
def test_weights_whose_inputs_say_nothing_stay_near_what_they_were(inputs):
    weights = random(16, 64)
    found = rounded(weights, inputs, W4)
    assert (found - weights).norm() < 1.5 * (nearest(weights, W4) - weights).norm()


@pytest.mark.parametrize("missed", ["inputs", "outputs"])
def test_refitting_undoes_some_of_what_earlier_layers_did_to_the_inputs(missed):
    weights, original = random(16, 64), random(2000, 64, seed=1)
    inputs, wanted = original + 0.05 * original @ random(64, 64, seed=2), original @ weights.T
    misses = original - inputs if missed == "inputs" else wanted - inputs @ weights.T
    fitted = rounded(weights, inputs, W8, misses, missed)
    assert (inputs @ fitted.T - wanted).norm() < 0.7 * (inputs @ weights.T - wanted).norm()


def test_a_groups_largest_weight_gets_the_side_with_the_extra_code():
    weights = torch.arange(-7.0, 9).repeat(2)[None] * torch.tensor([[1.0], [-1.0], [0.0]])
    scales = search_scales(weights, torch.ones(32), W4, torch.float16)
    assert scales[:2, 0].tolist() == [-1, 1]
    assert scales[2] > 0
    assert torch.equal(rounded(weights, torch.eye(32), W4), weights)
