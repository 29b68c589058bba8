import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelyard.services.predictor import stored
from modelyard.services.predictor.dequantize import Matrix
from modelyard.services.predictor.way import Way
from tests.predictor.harness import DEVICES

CPU, BF16, FP8 = torch.device("cpu"), torch.bfloat16, torch.float8_e4m3fn
KINDS = {"int8": torch.int8, "fp8": FP8}


def matrices(rows=208, columns=96):
    torch.manual_seed(0)
    weight, scale = torch.randn(rows, columns), torch.rand(rows) / 100
    words = torch.randint(-(2**31), 2**31, (rows, columns // 8), dtype=torch.int32)
    groups = (torch.rand(rows, 3) / 10).bfloat16()
    zero = torch.randint(-8, 8, (rows, 3), dtype=torch.int8)
    return {
        "int8": Matrix(torch.randint(-128, 128, (rows, columns), dtype=torch.int8), scale),
        "fp8": Matrix((weight * 90).to(FP8), scale),
        "int4": Matrix(words, groups, group=columns // 3, packing=(4, columns)),
        "int4 with zeros": Matrix(words, groups, zero, columns // 3, packing=(4, columns)),
        "packed int8": Matrix(words, scale, packing=(8, columns // 2)),
        "bf16": Matrix(weight.bfloat16()),
    }


def relative_error(found, expected):
    return float((found.cpu() - expected).norm() / expected.norm())


class Operations(TorchDispatchMode):
    """Records the operations that compute, and the largest tensor that one of them made."""

    def __init__(self):
        super().__init__()
        self.calls, self.largest = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view and "empty" not in str(function):
            self.calls.append((str(function), args))
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("kind", matrices())
def test_a_stored_weight_keeps_every_bit_and_is_widened_a_block_at_a_time(kind, monkeypatch):
    monkeypatch.setattr(stored, "_CPU_BLOCK_WEIGHTS", 1)
    matrix = matrices()[kind]
    expected, columns = matrix.dense(), matrix.shape[1]
    product = stored.widening(matrix, torch.float32)
    assert torch.equal(product(torch.eye(columns)), expected.T)
    with Operations() as seen:
        product(torch.ones(1, columns))
    assert seen.largest == 64 * columns


def test_every_fp8_number_widens_to_itself():
    numbers = torch.arange(256, dtype=torch.uint8).view(FP8)
    numbers = numbers[~numbers.float().isnan(), None]
    product = stored.widening(Matrix(numbers, torch.ones(254)), torch.float32)
    assert torch.equal(product(torch.ones(1, 1)), numbers.float().T)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_stored", [False, True], ids=["fast", "stored"])
@pytest.mark.parametrize("kind", matrices())
def test_a_product_in_bfloat16_is_off_by_its_rounding_only(kind, is_stored, device):
    matrix = matrices()[kind]
    x, bias = torch.randn(1, 5, matrix.shape[1]).bfloat16(), torch.randn(208)
    found = Way(torch.device(device), BF16, is_stored).linear([matrix], bias)(x.to(device))
    assert found.dtype == BF16
    assert relative_error(found, x.float() @ matrix.dense().T + bias) < 0.01


def test_parts_that_are_stored_differently_are_joined_without_being_widened():
    parts = [matrices()[kind] for kind in ("int4", "int8", "bf16")]
    with Operations() as seen:
        product = Way(CPU, torch.float32, is_stored=True).linear(parts)
    assert not seen.calls
    assert torch.equal(product(torch.eye(96)), torch.cat([part.dense() for part in parts]).T)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("rows", [1, 17, 70])
@pytest.mark.parametrize(("kind", "error"), [("int8", 0.015), ("fp8", 0.04)])
def test_an_8_bit_product_is_off_by_its_input_s_rounding_only(kind, error, rows, device):
    if device == "cuda" and kind == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    assert stored.has_product(KINDS[kind], torch.device(device), BF16)
    matrix = matrices()[kind]
    x = (torch.randn(1, rows, 96) * torch.logspace(-3, 3, rows)[:, None]).bfloat16()
    product = stored.eight_bit(matrix.to(device), BF16)
    pairs = zip(product(x.to(device))[0], x[0].float() @ matrix.dense().T, strict=True)
    assert max(relative_error(*pair) for pair in pairs) < error
    assert not product(torch.zeros_like(x, device=device)).any()


@pytest.mark.parametrize("rows", [1, 8, 33])
def test_the_8_bit_products_keep_to_cuda_s_rules_in_few_operations(rows):
    """On the meta device torch applies CUDA's checks to `_scaled_mm`, but not to `_int_mm`."""
    x = torch.empty(96, rows, dtype=BF16, device="meta").T
    fp8, int8 = (stored.eight_bit(matrices()[kind].to("meta"), BF16) for kind in ("fp8", "int8"))
    x = x.contiguous() if rows == 8 else x
    with Operations() as seen:
        assert fp8(x).shape == (rows, 208)
    assert len(seen.calls) == 5 + (not x.is_contiguous())
    with Operations() as seen:
        assert int8(x).shape == (rows, 208)
    [(codes, weight)] = [args for name, args in seen.calls if "_int_mm" in name]
    assert len(codes) > 16
    assert (codes.stride(), weight.stride()) == ((96, 1), (1, 96))


@pytest.mark.parametrize("kind", KINDS)
def test_a_weight_that_cuda_s_products_would_refuse_is_widened(kind):
    matrix, x = matrices(rows=200)[kind], torch.randn(3, 96).bfloat16()
    product = Way(CPU, BF16, True, frozenset(KINDS.values())).linear([matrix])
    assert torch.equal(product(x), stored.widening(matrix, BF16)(x))


@pytest.mark.parametrize(("kind", "operator"), [("int8", "_int_mm"), ("fp8", "_scaled_mm")])
def test_the_probe_declines_a_product_that_is_missing_or_wrong(kind, operator, monkeypatch):
    real = getattr(torch, operator)

    def missing(*args, **kwargs):
        raise RuntimeError("only supported on CUDA devices with compute capability >= 9.0")

    for broken in (missing, lambda *args, **kwargs: real(*args, **kwargs) * 1.03):
        monkeypatch.setattr(torch, operator, broken)
        assert not stored.has_product.__wrapped__(KINDS[kind], CPU, BF16)
