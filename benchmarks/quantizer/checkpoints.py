"""Generates Llama checkpoints of real sizes, with random bf16 weights, in little memory."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from modelyard.services.quantizer.headers import Shape, write_header
from tests.real_model import download

REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

# Hidden size, inner size, layers and key-value heads. 1B has TinyLlama's layers.
_SIZES = {"0.5B": (1024, 4096, 26, 4), "1B": (2048, 5632, 21, 4), "5B": (4096, 11008, 26, 16)}
_VOCABULARY, _HEAD_DIM = 49152, 64
_POOL = 1 << 24
_MOST_WRITERS = 5  # each holds a pool


def real_model() -> Path:
    return download(model=REAL_MODEL)


def generate(root: Path, size: str, shards: int = 1) -> Path:
    """The folder of a checkpoint with the real model's tokenizer, made if it is not there."""
    folder = root / f"{size}-in-{shards}"
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    hidden, inner, layers, kv_heads = _SIZES[size]
    shapes = llama_shapes(_VOCABULARY, hidden, inner, layers, hidden, kv_heads * _HEAD_DIM)
    write_weights(folder, shapes, shards)
    real = real_model()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(real / name, folder / name)
    config = json.loads((real / "config.json").read_text()) | {
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // _HEAD_DIM,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_weights(folder: Path, shapes: dict[str, Shape], shards: int = 1) -> None:
    total, so_far, index = sum(map(np.prod, shapes.values())), 0, {}
    for name, shape in shapes.items():
        number = (so_far + np.prod(shape) // 2) * shards // total + 1
        index[name] = f"model-{number:05}-of-{shards:05}" if shards > 1 else "model"
        index[name] += ".safetensors"
        so_far += np.prod(shape)

    def write(seed: int, file: str) -> None:
        _write(folder / file, {name: shapes[name] for name in index if index[name] == file}, seed)

    files = dict.fromkeys(index.values())
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_WRITERS)) as writers:
        list(writers.map(write, range(len(files)), files))
    if shards > 1:
        document = {"metadata": {}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(document))


def llama_shapes(
    vocabulary: int, hidden: int, inner: int, layers: int, queries: int, keys: int
) -> dict[str, Shape]:
    """Mistral's too. `queries` and `keys` are the widths of all such heads together."""
    block = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    return {
        "model.embed_tokens.weight": (vocabulary, hidden),
        **{
            f"model.layers.{number}.{name}.weight": shape
            for number in range(layers)
            for name, shape in block.items()
        },
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    }


def _write(path: Path, shapes: dict[str, Shape], seed: int) -> None:
    """Each stretch is a random window on one pool of normal values, which is quicker to make."""
    random = np.random.default_rng(seed)
    header, _, size = write_header((name, "BF16", shape) for name, shape in shapes.items())
    window = min(_POOL, size // 2)
    normal = random.standard_normal(2 * window, dtype=np.float32)
    normal *= np.float32(0.02)
    pool = normal.view(np.uint16)[1::2].copy()  # a bfloat16 is a float32's upper half
    with path.open("wb") as file:
        file.write(header)
        while left := (size - file.tell()) // 2:
            file.write(pool[random.integers(window) :][: min(left, window)].data)
