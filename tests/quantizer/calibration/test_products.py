import pytest
import torch

from modelyard.services.quantizer.calibration import products
from modelyard.services.quantizer.calibration.products import gram, linear, quick
from tests.quantizer.calibration.test_rounding import random


@pytest.fixture(params=sorted({False, products._HAS_BFLOAT16}), ids="bfloat16={}".format)
def tolerance(request, monkeypatch):
    monkeypatch.setattr(products, "_HAS_BFLOAT16", request.param)
    return 5e-3 if request.param else 1e-6


@pytest.mark.parametrize("rows", [0, 1, 700])
def test_a_product_in_blocks_is_torchs_own(rows, tolerance):
    inputs, weight, bias = random(3, rows, 40), random(40, 24, seed=1).T, random(24, seed=2)
    ours, theirs = linear(inputs, weight, bias), torch.nn.functional.linear(inputs, weight, bias)
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours - theirs).norm() <= tolerance * theirs.norm()


def test_the_gram_matrix_from_one_triangle_is_the_whole_product(tolerance):
    rows = random(450, 50)
    assert (gram(quick(rows)) - rows @ rows.T).norm() < tolerance * (rows @ rows.T).norm()
