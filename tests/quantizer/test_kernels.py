"""Both kernels give the bytes of compressed-tensors' own functions, which llm-compressor calls."""

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import quantize as their_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from modelyard.errors import BlockedError
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.codes import as_floats, bits_type, decode, is_finite
from modelyard.services.quantizer.numpy_kernel import NumpyKernel
from modelyard.services.quantizer.schemes import Encoding, default_scheme
from modelyard.services.quantizer.torch_kernel import TorchKernel, dequantize, quantize
from modelyard.stores.folder import FolderStore
from tests.quantizer.checkpoints import needs_gpu, plan_for

ENCODINGS = [
    Encoding("int", 8),
    Encoding("float", 8),
    Encoding("int", 8, packed=True),
    Encoding("int", 4, packed=True, group=128),
    Encoding("int", 4, packed=True, group=32),
]
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def awkward_weights(dtype):
    """Rows of every magnitude, with zeros of both signs, outliers and subnormal values."""
    random = torch.Generator().manual_seed(0)
    weights = torch.randn(96, 256, generator=random) * torch.logspace(-9, 3, 96)[:, None]
    weights[3], weights[4], weights[50, ::2] = 0.0, -0.0, -0.0
    weights[60, 7] *= 3000
    weights[5] = torch.finfo(dtype).tiny * torch.randn(256, generator=random)
    return weights.to(dtype)


def every_pair_of_significands():
    """Each bfloat16 of 24 binades, both signs, under each possible largest significand."""
    largest = 0x3F80 + torch.arange(128)[:, None]
    magnitudes = largest - torch.arange(24 * 128)
    return torch.cat([magnitudes, magnitudes - 0x8000], dim=1).to(torch.int16).view(torch.bfloat16)


def reference(weights, encoding):
    arguments = QuantizationArgs(
        num_bits=encoding.bits,
        type=encoding.kind,
        strategy="group" if encoding.group else "channel",
        group_size=encoding.group,
    )
    groups = weights.view(len(weights), -1, encoding.group or weights.shape[1])
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    codes = their_quantize(weights, scales, zeros, arguments, dtype=arguments.pytorch_dtype())
    if encoding.packed:
        codes = pack_to_int32(codes, encoding.bits)
    return [tensor.view(torch.uint8).numpy().tobytes() for tensor in (codes, scales)]


def bits_of(weights, dtype):
    return weights.view(torch.uint8).numpy().view(bits_type(dtype))


def encode(kernel, weights, dtype, encoding):
    return [array.tobytes() for array in kernel.encode(bits_of(weights, dtype), dtype, encoding)]


@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_numpy_gives_the_reference_bytes_for_bfloat16(encoding):
    kernel = NumpyKernel()
    for weights in (every_pair_of_significands(), awkward_weights(torch.bfloat16)):
        assert encode(kernel, weights, "BF16", encoding) == reference(weights, encoding)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_torch_gives_the_reference_bytes(encoding, dtype, device):
    weights = awkward_weights(DTYPES[dtype])
    assert encode(TorchKernel(device), weights, dtype, encoding) == reference(weights, encoding)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("encoding", ENCODINGS, ids=str)
def test_torch_decodes_to_the_same_weights_as_numpy(encoding, device):
    codes, scales = quantize(awkward_weights(torch.bfloat16), encoding)
    expected = decode(codes.numpy(), as_floats(bits_of(scales, "BF16"), "BF16"), encoding)
    decoded = dequantize(codes.to(device), scales.to(device), encoding)
    assert np.array_equal(decoded.cpu().numpy(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_nan_and_infinity_count_as_not_finite(dtype):
    top = torch.finfo(DTYPES[dtype]).max
    for value in (top, -top, -0.0, np.inf, -np.inf, np.nan):
        values = torch.tensor([1.0, value, -2.0], dtype=DTYPES[dtype])
        assert is_finite(bits_of(values, dtype), dtype) == np.isfinite(value)


@needs_gpu
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
async def test_a_gpu_writes_the_same_files_as_the_cpu(tiny_llama, tmp_path, scheme):
    plan, store = await plan_for(tiny_llama, scheme), FolderStore(tmp_path)
    cpu, gpu = [await build_artifact(plan, store, name, device=name) for name in ("cpu", "cuda")]
    assert gpu.files == cpu.files


async def test_asking_for_a_missing_gpu_says_what_to_do(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(BlockedError, match=r"no CUDA GPU.*cpu or auto"):
        await build_artifact(await plan_for(tiny_llama), FolderStore(tmp_path), "a", device="cuda")


def test_the_default_scheme_is_fp8_from_compute_capability_8_9():
    schemes = [default_scheme(capability) for capability in (None, 8.6, 8.9, 12.0)]
    assert schemes == ["w8a8", "w8a8", "fp8", "fp8"]
