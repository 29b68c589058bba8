"""Measures artifacts against their original on held-out text, all in stock transformers."""

import inspect
import json
import shlex
import statistics
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

_ROW_TOKENS = 512


@dataclass(frozen=True)
class Fidelity:
    kl: float
    agreement: float
    by_kind: dict[str, float]


def held_out(model: Path) -> dict[str, list[list[int]]]:
    """Two rows of each kind. What is not Python's own was written by a model for this purpose."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    written = json.loads(Path(__file__).with_name("held_out.json").read_bytes())
    texts = {
        "chat": [tokenizer.apply_chat_template(chat, tokenize=False) for chat in written["chat"]],
        "prose": [*written["prose"], topics["naming"]],
        "code": [inspect.getsource(code) for code in (shlex.shlex, statistics.NormalDist)],
        "languages": written["languages"],
    }
    return {
        kind: [tokenizer.encode(text)[:_ROW_TOKENS] for text in some]
        for kind, some in texts.items()
    }


class Judge:
    def __init__(self, model: Path, rows: dict[str, list[list[int]]]) -> None:
        self._rows, original = rows, _load(model)
        self._expected = {kind: _predict(original, some) for kind, some in rows.items()}

    def measure(self, artifact: Path) -> Fidelity:
        model, kls, agreed = _load(artifact), {}, []
        for kind, expected in self._expected.items():
            found = _predict(model, self._rows[kind])
            agreed.append(found.argmax(-1) == expected.argmax(-1))
            kls[kind] = found.neg_().add_(expected).mul_(expected.exp()).sum(-1)
        return Fidelity(
            torch.cat([*kls.values()]).mean().item(),
            torch.cat(agreed).float().mean().item(),
            {kind: each.mean().item() for kind, each in kls.items()},
        )


def _load(folder: Path) -> Any:
    """compressed-tensors rounds the activations too, where the scheme does."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def _predict(model: Any, rows: list[list[int]]) -> torch.Tensor:
    logits = (model(torch.tensor([row]), use_cache=False).logits[0] for row in rows)
    return torch.cat([each.log_softmax(-1) for each in logits])
