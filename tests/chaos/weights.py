"""Tiny models and LoRAs, and a prompt whose next token says which of them has answered.

`python -m tests.chaos.weights FOLDER` makes them, so that the harness itself needs no torch.
"""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

_RAN = "ran"


@dataclass(frozen=True)
class Weights:
    prompt: list
    answers: dict
    """By folder. They come from transformers and peft, so modelyard has no say in them."""
    bases: list
    pickled: str
    """A folder whose weights are a pickle that calls a function."""
    control_ids: list

    @classmethod
    def made_in(cls, folder):
        folder.mkdir()
        with (folder / "log").open("wb") as log:
            command = [sys.executable, "-m", __name__, folder]
            status = subprocess.Popen(command, stdout=log, stderr=log).wait()
        assert status == 0, (folder / "log").read_text()
        return cls(**json.loads((folder / "weights.json").read_text()))

    @property
    def mark(self):
        """The folder that a model's own code makes, if that is ever run."""
        return Path(self.pickled).with_name(_RAN)


def _build(folder):
    import peft
    import torch
    import transformers

    from tests.tiny_models import SPECIAL_TOKENS, VOCAB_SIZE, build_adapter, build_model

    bases = [build_model(folder / f"model-{n}", seed=n) for n in range(3)]
    loras = [build_adapter(folder / f"lora-{n}", bases[0], seed=n) for n in range(2)]
    load = transformers.AutoModelForCausalLM.from_pretrained
    loaded = [load(base, dtype="float32") for base in bases]
    loaded += [peft.PeftModel.from_pretrained(load(bases[0], dtype="float32"), a) for a in loras]
    random = torch.Generator().manual_seed(0)
    prompts = torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, (4000, 2), generator=random)
    with torch.no_grad():
        best = torch.stack([model(prompts).logits[:, -1] for model in loaded]).topk(2)
    # Rounding must not change an answer, so the prompt with the clearest ones is taken.
    margins = (best.values[..., 0] - best.values[..., 1]).amin(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases[0])
    for at in margins.argsort(descending=True):
        texts = [tokenizer.decode([t], skip_special_tokens=True) for t in best.indices[:, at, 0]]
        if len(set(texts)) == len(texts) and all(text and text.isascii() for text in texts):
            break
    else:
        raise AssertionError("no prompt tells these weights apart")

    class Call:
        def __reduce__(self):
            return os.mkdir, (str(folder / _RAN),)

    pickled = shutil.copytree(bases[0], folder / "pickled", ignore=lambda *_: ["model.safetensors"])
    torch.save({"weight": Call()}, pickled / "pytorch_model.bin")
    _add_own_code(bases[1], folder / _RAN)
    answers = dict(zip(map(str, bases + loras), texts, strict=True))
    control_ids = list(range(len(SPECIAL_TOKENS)))
    return Weights(prompts[at].tolist(), answers, list(map(str, bases)), str(pickled), control_ids)


def _add_own_code(model, mark):
    (model / "own.py").write_text(f"import os\nos.mkdir({str(mark)!r})\n")
    config = json.loads((model / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (model / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    Path(sys.argv[1], "weights.json").write_text(json.dumps(asdict(_build(Path(sys.argv[1])))))
