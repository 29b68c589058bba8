"""Tiny models and LoRAs, and a prompt whose next token says which of them has answered."""

from dataclasses import dataclass

import peft
import torch
import transformers

from tests.tiny_models import SPECIAL_TOKENS, VOCAB_SIZE, build_adapter, build_model


@dataclass(frozen=True)
class Weights:
    prompt: list
    answers: dict
    """By folder. They come from transformers and peft, so modelyard has no say in them."""

    @classmethod
    def build(cls, folder, *, models, adapters):
        """The adapters are all for the first model."""
        bases = [build_model(folder / f"model-{n}", seed=n) for n in range(models)]
        loras = [build_adapter(folder / f"lora-{n}", bases[0], seed=n) for n in range(adapters)]
        load = transformers.AutoModelForCausalLM.from_pretrained
        loaded = [load(base, dtype="float32") for base in bases]
        loaded += [
            peft.PeftModel.from_pretrained(load(bases[0], dtype="float32"), a) for a in loras
        ]
        random = torch.Generator().manual_seed(0)
        shape = (2_000 * len(loaded), 2)
        prompts = torch.randint(len(SPECIAL_TOKENS), VOCAB_SIZE, shape, generator=random)
        with torch.no_grad():
            best = torch.stack([model(prompts).logits[:, -1] for model in loaded]).topk(2)
        # Rounding must not change an answer, so the prompt with the clearest ones is taken.
        margins = (best.values[..., 0] - best.values[..., 1]).amin(0)
        tokenizer = transformers.AutoTokenizer.from_pretrained(bases[0])
        for at in margins.argsort(descending=True):
            texts = [
                tokenizer.decode([t], skip_special_tokens=True) for t in best.indices[:, at, 0]
            ]
            if len(set(texts)) == len(texts) and all(text and text.isascii() for text in texts):
                folders = map(str, bases + loras)
                return cls(prompts[at].tolist(), dict(zip(folders, texts, strict=True)))
        raise AssertionError("no prompt tells these weights apart")
