"""The names of the files that the quantizer reads from a checkpoint."""

from collections.abc import Collection, Iterable, Sequence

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
NESTED_PATTERNS = ("*/*model*", "*/*/*model*", "*/*/*/*model*")
"""Find weights in subfolders. No deeper, since a folder may be a home that is given by mistake."""

_MOST_NAMED = 8


def is_named_template(name: str) -> bool:
    return name.startswith(TEMPLATE_FOLDER) and name.endswith(".jinja") and name.count("/") == 1


def tokenizer_names(present: Collection[str]) -> list[str]:
    whole = "tokenizer.json" in present
    vocabulary = ("tokenizer.json",) if whole else (*VOCABULARIES, "merges.txt")
    named = sorted(filter(is_named_template, present))
    return [name for name in (*vocabulary, *TOKENIZER_SETTINGS, *named) if name in present]


def model_subfolders(paths: Iterable[str]) -> list[str]:
    """Those that hold an adapter or a checkpoint, adapters first: they are the easier to miss."""
    files = [path.rpartition("/") for path in sorted(paths) if not path.startswith(".")]
    kinds = (ADAPTER_WEIGHT_FILES, WEIGHT_FILES)
    found = (folder for kind in kinds for folder, _, name in files if folder and name in kind)
    return list(dict.fromkeys(found))


def subfolder_advice(subfolders: Sequence[str], repo: str | None = None) -> str:
    """Names the subfolders, and says how to submit one. `repo` is given if they are on the Hub."""
    named = ", ".join(f"{name}/" for name in subfolders[:_MOST_NAMED])
    more = f" and {len(subfolders) - _MOST_NAMED:,} more" if subfolders[_MOST_NAMED:] else ""
    how = "give that subfolder as the model"
    if repo:
        how = f"fetch it with `hf download {repo} --local-dir DIR`, and {how}"
    return f"The adapter or checkpoint in {named}{more} is not used. To submit one, {how}."
