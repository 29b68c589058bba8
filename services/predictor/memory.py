"""How much memory is free, and how to hand back what this process no longer uses."""

import psutil
import torch

from modelyard.system.heap import trim_heap


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available


def return_free_memory() -> None:
    """Both allocators keep what has been freed, though other predictors may need it."""
    torch.cuda.empty_cache()
    trim_heap()
