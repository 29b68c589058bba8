"""vLLM's own command line, on a CPU. It runs in vLLM's venv, where bin/vllm starts it."""

import gc
import multiprocessing
import sys
from types import ModuleType

_UNLESS_GIVEN = {"--host": "127.0.0.1", "--kv-cache-memory-bytes": "200000000"}


def main():
    gc.set_threshold(100_000)  # frequent collections only slow the imports
    import operators  # noqa: F401
    import torch

    # vLLM imports one of these for its operators, by the kind of CPU.
    for name in ("vllm._C", "vllm._C_AVX2", "vllm._C_AVX512"):
        sys.modules[name] = ModuleType(name)
    # It describes operators that PyPI's torchvision has only for CUDA's torch. Text needs none.
    sys.modules["torchvision._meta_registrations"] = ModuleType("torchvision._meta_registrations")
    # With AMX it would call other operators, which take weights in a layout of their own.
    torch.cpu._is_amx_tile_supported = lambda: False

    from vllm.entrypoints.cli.main import main as vllm
    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils

    # vLLM would import everything twice more, in new interpreters that keep CUDA's state apart:
    # one to look at the model's class, and one for the engine, which needs the operators too.
    registry._run_in_subprocess = lambda look: look()
    utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    if sys.argv[1:2] == ["serve"]:
        given = {argument.partition("=")[0] for argument in sys.argv}
        sys.argv += [f"{flag}={_UNLESS_GIVEN[flag]}" for flag in _UNLESS_GIVEN.keys() - given]
        sys.argv.append("--enforce-eager")
    vllm()


if __name__ == "__main__":
    main()
