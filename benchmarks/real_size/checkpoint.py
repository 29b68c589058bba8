"""Generates a checkpoint in Mistral Nemo's shapes, and a judge, from nothing but random numbers."""

import json
import math
from dataclasses import dataclass
from itertools import chain, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from benchmarks.quantizer.checkpoints import llama_shapes, write_weights
from modelyard.services.quantizer.headers import Shape

VOCABULARY = 131_072
WIDTH_STEP = 128  # so that every matrix has whole w4a16 groups

_SPECIAL = ("<unk>", "<s>", "</s>", "<pad>", "[INST]", "[/INST]")
_SPACE = "Ġ"  # as a byte-level vocabulary spells it
_TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}"
    "{% if each.role == 'assistant' %}{{ each.content }}{{ eos_token }}"
    "{% else %}[INST]{{ each.content }}[/INST]{% endif %}{% endfor %}"
)
_SHARD_BYTES = 5 * 10**9


@dataclass(frozen=True)
class Size:
    """Mistral Nemo's own, or its proportions at another depth and width."""

    layers: int = 40
    width: int = 5120

    @property
    def is_full(self) -> bool:
        return self == Size()

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def config(self) -> dict[str, Any]:
        kv_heads = max(1, self.width // 640)
        return {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "dtype": "bfloat16",
            "vocab_size": VOCABULARY,
            "hidden_size": self.width,
            "intermediate_size": round(2.8 * self.width / WIDTH_STEP) * WIDTH_STEP,
            "num_hidden_layers": self.layers,
            "num_attention_heads": 4 * kv_heads,
            "num_key_value_heads": kv_heads,
            "head_dim": min(128, self.width // 4),
            "hidden_act": "silu",
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
            "tie_word_embeddings": False,
            "bos_token_id": _SPECIAL.index("<s>"),
            "eos_token_id": _SPECIAL.index("</s>"),
        }

    def shapes(self) -> dict[str, Shape]:
        config = self.config()
        queries, keys = (
            config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
        )
        inner = config["intermediate_size"]
        return llama_shapes(VOCABULARY, self.width, inner, self.layers, queries, keys)


def generate(model: Path, judge: Path, size: Size) -> None:
    """The judge is an entailment model, and at most as deep and wide as the default one."""
    tokenizer = make_tokenizer().to_str()
    _write(model, size.config(), size.shapes(), tokenizer)
    small = Size(min(size.layers, 12), min(size.width, 768))
    config = small.config() | {
        "architectures": ["MistralForSequenceClassification"],
        "id2label": {0: "entailment", 1: "not_entailment"},
        "pad_token_id": _SPECIAL.index("<pad>"),
    }
    shapes = small.shapes() | {"score.weight": (2, small.width)}
    del shapes["lm_head.weight"]
    _write(judge, config, shapes, tokenizer)


def make_tokenizer() -> Tokenizer:
    """Byte-level BPE, filled up with runs of letters, so that a random reply is neither empty
    nor cut short by a newline."""
    singles = [*_SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    runs = chain.from_iterable(
        map("".join, product(_SPACE + ascii_lowercase, *[ascii_lowercase] * more))
        for more in (1, 2, 3)
    )
    merged = list(islice(runs, VOCABULARY - len(singles)))
    vocabulary = {token: number for number, token in enumerate([*singles, *merged])}
    merges = [(run[0], run[1]) if len(run) == 2 else (run[:2], run[2:]) for run in merged]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", "<s> $A <s> $B", [("<s>", vocabulary["<s>"])]
    )
    tokenizer.add_special_tokens(list(_SPECIAL))
    return tokenizer


def _write(folder: Path, config: dict[str, Any], shapes: dict[str, Shape], tokenizer: str) -> None:
    folder.mkdir()
    shards = math.ceil(2 * sum(map(math.prod, shapes.values())) / _SHARD_BYTES)
    write_weights(folder, shapes, shards)
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    texts = {
        "config.json": json.dumps(config),
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | names),
        "chat_template.jinja": _TEMPLATE,
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
