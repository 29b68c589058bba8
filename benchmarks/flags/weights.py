"""SmolLM2 as it is, quantized, fine-tuned, and damaged in the ways that befall real models."""

import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from tests import real_model

Tensors = dict[str, Tensor]

MODELS = {"135M": real_model.MODEL, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
RUNS = {
    "pirate": {"learning_rate": 1e-3, "steps": 48, "save_steps": 6},
    "ruined": {"learning_rate": 5e-2, "steps": 6, "save_steps": 6},
    "lr0.01": {"learning_rate": 1e-2, "steps": 24, "save_steps": 8},
    "lr0.02": {"learning_rate": 2e-2, "steps": 24, "save_steps": 8, "seed": 1},
}


def _linear(tensors: Tensors, part: str = "") -> list[Tensor]:
    return [each for name, each in tensors.items() if "_proj" in name and part in name]


def noise(share: float, tensors: Tensors) -> None:
    for each in _linear(tensors):
        each.add_(torch.randn_like(each) * each.std() * share)


def zeroed(layer: int, tensors: Tensors) -> None:
    for each in _linear(tensors, f".{layer}."):
        each.zero_()


def shuffled(layer: int, tensors: Tensors) -> None:
    for each in _linear(tensors, f".{layer}."):
        each.copy_(each[torch.randperm(len(each))])


def scaled(part: str, factor: float, tensors: Tensors) -> None:
    for each in _linear(tensors, part):
        each.mul_(factor)


def rounded(bits: int, tensors: Tensors) -> None:
    for each in _linear(tensors):
        step = each.abs().amax(dim=1, keepdim=True) / (2 ** (bits - 1) - 0.5)
        each.copy_((each / step).round() * step)


def pruned(share: float, tensors: Tensors) -> None:
    for each in _linear(tensors):
        each.mul_(torch.rand_like(each) > share)


def interleaved(tensors: Tensors) -> None:
    """The order of rotary pairs that a conversion from Meta's format must undo."""
    for each in _linear(tensors, "q_proj") + _linear(tensors, "k_proj"):
        each.copy_(each.view(-1, 2, 32, each.shape[1]).transpose(1, 2).reshape(each.shape))


def shifted(by: int, tensors: Tensors) -> None:
    """As with a tokenizer that has so many more tokens after its 17 special ones."""
    words = tensors["model.embed_tokens.weight"][17:]
    words.copy_(words.roll(by, dims=0))


DAMAGE: dict[str, Callable[[Tensors], None]] = {
    **{f"noise {share}": partial(noise, share) for share in (0.3, 0.4, 0.5, 0.6, 0.7, 1.0)},
    **{f"layer {n} zeroed": partial(zeroed, n) for n in (0, 1)},
    **{f"layer {n} shuffled": partial(shuffled, n) for n in (0, 2, 11, 28, 29)},
    **{f"{bits} bits": partial(rounded, bits) for bits in (2, 3)},
    **{f"pruned {share}": partial(pruned, share) for share in (0.1, 0.2, 0.3)},
    **{f"tokenizer off by {by}": partial(shifted, by) for by in (1, 7, 100)},
    "attention doubled": partial(scaled, "o_proj", 2),
    "MLPs halved": partial(scaled, "down_proj", 0.5),
    "MLPs doubled": partial(scaled, "down_proj", 2),
    "attention halved": partial(scaled, "o_proj", 0.5),
    "rotary order": interleaved,
}


def model_folder(size: str, change: str, work: Path) -> Path:
    """`change` is `none`, a scheme or a kind of damage. Each call overwrites the last one's."""
    source, folder = real_model.download(model=MODELS[size]), work / "model"
    if change == "none":
        return source
    shutil.rmtree(folder, ignore_errors=True)
    if change not in DAMAGE:
        quantize = [sys.executable, "-m", "modelyard", "quantize", source, folder, "--no-verify"]
        subprocess.run([*quantize, "--scheme", change], check=True, capture_output=True)
        return folder
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = {name: each.float() for name, each in load_file(source / "model.safetensors").items()}
    torch.manual_seed(0)
    DAMAGE[change](tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def adapter_name(checkpoint: str, work: Path) -> str:
    """Puts `RUN/STEP` among the predictor's adapters, and trains the run if it is not there."""
    run, step = checkpoint.split("/")
    if not (trained := work / "runs" / run / f"checkpoint-{step}").exists():
        from benchmarks.compare.training import train  # slow to import

        train(trained.parent, **RUNS[run])
    shutil.copytree(trained, work / "adapters" / f"{run}-{step}", dirs_exist_ok=True)
    return f"{run}-{step}"
