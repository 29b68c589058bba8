"""The peer for speed and for accuracy: stock transformers in float32, on the same weights."""

import contextlib
import io
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.models import Feed
from modelyard.services.predictor.models.loading import load_model
from modelyard.services.predictor.options import Options


def load_reference(artifact: Path) -> Any:
    """compressed-tensors does this dequantizing, so the predictor's own is put to the test."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(artifact)
    plain = {"dtype": torch.float32, "use_kernels": False}
    if not hasattr(config, "quantization_config"):
        return transformers.AutoModelForCausalLM.from_pretrained(artifact, **plain)
    # `dequantize=True` would round to bfloat16. This decompresses in float32 on the first pass.
    with contextlib.redirect_stderr(io.StringIO()):  # progress bars
        stock = transformers.AutoModelForCausalLM.from_pretrained(artifact, **plain)
        stock(torch.tensor([[0]]))
    # A fresh model has none of the hooks that imitate quantized activations and slow it down.
    del config.quantization_config
    return type(stock).from_pretrained(None, config=config, state_dict=stock.state_dict(), **plain)


def generate_seconds(reference: Any, prompt: list[int], n: int, tokens: int) -> float:
    start = time.perf_counter()
    reference.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=True,
        top_k=40,
        num_return_sequences=n,
        min_new_tokens=tokens,
        max_new_tokens=tokens,
    )
    return time.perf_counter() - start


@torch.inference_mode()
def divergence(artifact: Path, reference: Any, prompt: list[int], n: int, tokens: int) -> float:
    """The mean KL, over the whole vocabulary, at each position of two of `n` sampled replies."""
    model = load_model(Checkpoint(artifact), Options(artifact, device="cpu"))
    cache = model.open(prompt, n, tokens)
    while cache.filled < len(prompt):
        logits = model.forward([Feed.prompt(cache, 256)])
    steps, drawn = [logits.expand(n, -1)], []
    torch.manual_seed(0)
    for _ in range(tokens - 1):
        drawn.append(steps[-1].softmax(dim=1).multinomial(1)[:, 0].tolist())
        steps.append(model.forward([Feed.reply(cache, dict(enumerate(drawn[-1])))]))
    rows = [0, n - 1]
    texts = torch.tensor([prompt + [step[row] for step in drawn] for row in rows])
    return mean_kl(reference(texts, logits_to_keep=tokens).logits, torch.stack(steps, dim=1)[rows])


def mean_kl(reference: torch.Tensor, logits: torch.Tensor) -> float:
    plain, ours = (each.double().log_softmax(dim=-1) for each in (reference, logits))
    return float((plain.exp() * (plain - ours)).sum(dim=-1).mean())
