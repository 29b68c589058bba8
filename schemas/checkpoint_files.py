"""The names of the files that the quantizer reads from a checkpoint."""

from collections.abc import Collection

# In transformers' order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
GENERATION_CONFIG = "generation_config.json"
VOCABULARIES = ("tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt")
TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
TEMPLATE_FOLDER = "additional_chat_templates/"
UPLOADED_TEMPLATES = "additional_chat_templates."
"""Stands for the folder in an upload, which has none."""


def is_named_template(name: str) -> bool:
    return name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja") and name.count("/") == 1


def tokenizer_names(present: Collection[str]) -> list[str]:
    whole = "tokenizer.json" in present
    vocabulary = ("tokenizer.json",) if whole else (*VOCABULARIES, "merges.txt")
    named = sorted(filter(is_named_template, present))
    return [name for name in (*vocabulary, *TOKENIZER_SETTINGS, *named) if name in present]
