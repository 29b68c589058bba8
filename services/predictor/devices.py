"""Chooses the device and its arithmetic, and keeps the process within its share of a GPU."""

import torch

from modelyard.errors import PermanentError

# CUDA's context and libraries take about this much of a GPU, outside torch's allocator.
_CUDA_CONTEXT_BYTES = 600 * 2**20


def choose_device(choice: str) -> torch.device:
    """A machine's GPU is never passed over, unless the CPU is asked for."""
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise PermanentError(
            "load_failed",
            f"--device cuda was given, but torch sees no GPU (it is version {torch.__version__}). "
            "Install a CUDA build of torch and check CUDA_VISIBLE_DEVICES, or use --device cpu.",
        )
    # cuDNN's attention builds a plan for each new length, and every step has a new length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda")


def compute_type(device: torch.device) -> torch.dtype:
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32


def claim_memory(device: torch.device, free: int, limit: int | None) -> int:
    """Return the bytes that tensors may take. On a GPU, torch is held to a given limit."""
    if limit is None or device.type != "cuda":
        return min(free, limit or free)
    # Left alone, the allocator would keep freed blocks that belong to the GPU's other users.
    share = max(0, min(free, limit - _CUDA_CONTEXT_BYTES))
    torch.cuda.set_per_process_memory_fraction(share / torch.cuda.mem_get_info()[1])
    return share
