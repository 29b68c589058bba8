import pytest
import torch

from modelyard.services.quantizer.calibration import products
from modelyard.services.quantizer.calibration.products import linear, moments, quick_type, solve
from tests.quantizer.calibration.test_rounding import correlated, random


@pytest.fixture(params=sorted({False, products._HAS_BFLOAT16}), ids="bfloat16={}".format)
def tolerance(request, monkeypatch):
    monkeypatch.setattr(products, "_HAS_BFLOAT16", request.param)
    return 5e-3 if request.param else 1e-6


@pytest.mark.parametrize("rows", [0, 1, 700])
def test_a_product_is_torchs_own(rows, tolerance):
    inputs, weight, bias = random(3, rows, 40), random(40, 24, seed=1).T, random(24, seed=2)
    ours, theirs = linear(inputs, weight, bias), torch.nn.functional.linear(inputs, weight, bias)
    assert (ours.shape, ours.dtype) == (theirs.shape, quick_type(ours.device))
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_moments_from_parts_and_one_triangle_are_the_whole_products(tolerance):
    inputs, misses = random(50, 450), random(50, 7, seed=1)
    found = moments(zip(inputs.split(20), misses.split(20), strict=True))
    for ours, theirs in zip(found, (inputs.T @ inputs, inputs.T @ misses), strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize("width", [1, 192, 451])
def test_solving_by_halves_is_solving_whole(width, tolerance):
    inputs, expected = correlated(300, width), random(width, 9)
    hessian = inputs.T @ inputs
    hessian.diagonal().mul_(1.5)
    found = solve(torch.linalg.cholesky(hessian), hessian @ expected)
    assert (found - expected).norm() < max(5 * tolerance, 1e-4) * expected.norm()
