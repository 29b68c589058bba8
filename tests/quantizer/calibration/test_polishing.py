import pytest
import torch

from modelyard.services.quantizer.calibration.polishing import polish
from tests.predictor.harness import DEVICES
from tests.quantizer.calibration.test_rounding import W4, correlated, random


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_round_lowers_the_error_of_the_outputs_with_codes_that_fit(dtype, device):
    wanted, inputs = random(96, 40).to(device), correlated(500, 96).to(device)
    scales = torch.full((3, 40), 0.35, dtype=dtype, device=device)
    values, losses = (wanted / 0.35).round().clamp(*W4.limits), []
    for _ in range(3):
        decoded = values * scales.repeat_interleave(W4.group, 0)
        losses.append((inputs @ (wanted - decoded)).square().sum())
        polish(values, scales, wanted, inputs.T @ inputs, W4)
    assert losses[2] < losses[1] < 0.6 * losses[0]
    assert torch.equal(values, values.round().clamp(*W4.limits))


def test_a_wrong_scale_and_a_wrong_code_are_put_right():
    right = random(32, 2).mul(3).round().clamp(*W4.limits)
    values, scales = right.clone(), torch.tensor([[0.6, -0.25]], dtype=torch.bfloat16)
    values[5, 1] -= values[5, 1].sign() or 1
    wanted = right * torch.tensor([0.5, -0.25])
    polish(values, scales, wanted, torch.eye(32), W4)
    assert torch.equal(values, right)
    assert scales.tolist() == [[0.5, -0.25]]


def test_a_group_of_zeros_keeps_a_scale_that_can_be_divided_by():
    values, scales = torch.zeros(32, 1), torch.ones(1, 1)
    polish(values, scales, torch.zeros(32, 1), torch.eye(32), W4)
    assert (values.abs().sum(), scales.item()) == (0, 1)
