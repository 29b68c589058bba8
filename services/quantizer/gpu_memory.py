"""Borrows memory on a GPU that served models share, and gives it back when the work ends."""

import gc
import threading
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import torch

from modelyard.errors import BusyError, ModelyardError, PermanentError, TemporaryError
from modelyard.system.threads import off_loop

# The allocator, a new context and cuBLAS each have their own way to say it.
_FULL = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")

_borrowers: set[object] = set()
_changing = threading.Lock()


@asynccontextmanager
async def borrowed() -> AsyncIterator[None]:
    """Around all work on the GPU. Running out of its memory becomes an error with a cure."""
    borrower = object()
    try:
        await off_loop(lambda: _enter(borrower))
        yield
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # their variables hold tensors
        if isinstance(error, RuntimeError) and any(words in str(error) for words in _FULL):
            # torch's first sentences give the sizes, and the rest is advice for programmers.
            cause = ". ".join(str(error).partition("\n")[0].split(". ")[:3]).rstrip(".")
            raise _no_room(cause) from error
        raise
    finally:
        await off_loop(lambda: _leave(borrower))


def require_room(work: str, needed: int) -> None:
    """Refuse in advance, since finding out by trying would take the served models' headroom."""
    free, total = torch.cuda.mem_get_info()
    if needed > free:
        raise _no_room(
            f"{work} needs about {needed / 1e6:,.0f} MB, and {free / 1e6:,.0f} MB of its "
            f"{total / 1e6:,.0f} MB are free",
            BusyError if needed < total else PermanentError,
        )


def _enter(borrower: object) -> None:
    with _changing:
        _borrowers.add(borrower)
    # The environment can turn TF32 on, which keeps 10 bits of each factor.
    torch.set_float32_matmul_precision("highest")


def _leave(borrower: object) -> None:
    with _changing:
        _borrowers.discard(borrower)
        if not torch.cuda.is_initialized():
            return
        gc.collect()  # a model and its hooks refer to each other
        if not _borrowers:  # each thread that multiplied keeps one, and may be using it
            torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.accelerator.empty_host_cache()


def _no_room(cause: str, kind: type[ModelyardError] = TemporaryError) -> ModelyardError:
    return kind(
        "gpu_full",
        f"The GPU has no room for the quantizer: {cause}. Free some of its memory, or work on "
        "the CPU with --device cpu or the quantize_device setting.",
    )
