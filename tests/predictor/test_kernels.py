import pytest
import torch

from modelyard.services.predictor import kernels
from modelyard.services.predictor.dequantize import Matrix

CPU = torch.device("cpu")


def matrices():
    torch.manual_seed(0)
    weight, scale = torch.randn(200, 96), (torch.rand(200) / 100).bfloat16().float()
    return {
        "int8": Matrix(torch.randint(-128, 128, (200, 96), dtype=torch.int8), scale),
        "fp8": Matrix((weight * 90).to(torch.float8_e4m3fn), scale),
        "int4": Matrix(torch.randint(-8, 8, (200, 96)) * scale[:96]),
        "tiny bf16": Matrix((weight * 1e-7).bfloat16()),
        "huge bf16": Matrix((weight * 1e7).bfloat16()),
        "fp32": Matrix(weight),
        "zeros": Matrix(torch.zeros(200, 96)),
    }


@pytest.mark.parametrize("kind", matrices())
def test_a_kernel_keeps_every_bit_of_a_weight_or_declines_it(kind):
    matrix = matrices()[kind]
    declined = []
    for kernel in kernels.ranked():
        if product := kernel(matrix):
            assert torch.equal(product(torch.eye(96)), matrix.dense().T)
        else:
            declined.append(kernel)
    assert declined == [k for k in kernels.ranked() if kind == "fp32" and k is kernels.fbgemm_fp16]


def test_a_large_weight_is_packed_in_blocks_with_the_same_result(monkeypatch):
    monkeypatch.setattr(kernels, "_BLOCK_WEIGHTS", 64 * 96)
    matrix, bias, x = matrices()["int8"], torch.randn(200), torch.randn(1, 5, 96)
    torch.testing.assert_close(kernels.linear(matrix, bias, CPU)(x), x @ matrix.dense().T + bias)


def test_a_missing_or_wrong_kernel_leaves_the_plain_one(monkeypatch):
    monkeypatch.setattr(kernels, "fbgemm_fp16", lambda _: torch.ops.quantized.removed_from_torch)
    monkeypatch.setattr(kernels, "onednn_fp32", lambda m: lambda x: 1.01 * x @ m.dense().T)
    assert kernels.ranked.__wrapped__() == [kernels.plain]
