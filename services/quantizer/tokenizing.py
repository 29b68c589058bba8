"""Gives an artifact a tokenizer.json that, on its own, encodes as AutoTokenizer does."""

import functools
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from modelyard.errors import ModelyardError, PermanentError
from modelyard.services.quantizer.sources import dump_json
from modelyard.services.quantizer.tokenizer_classes import imitate_auto_tokenizer
from modelyard.services.quantizer.tokenizer_files import (
    CONFIG,
    TEMPLATE,
    WHOLE,
    Files,
    added_tokens,
    chat_templates,
    clean_text,
    merged_config,
    template_notes,
    token_text,
)

# Gemma 3's text-only models share the tokenizer of the ones that see, but not this last row.
_BEYOND_THE_EMBEDDING = {"<image_soft_token>"}
_SAMPLE = "Hello,  World! It's 12345.6 (x_y)\n\n\tcafe\u0301 \ufb01 \u4f60\u597d \U0001f642 "


@dataclass(frozen=True)
class PreparedTokenizer:
    files: dict[str, bytes]
    size: int
    end_id: int | None
    traits: dict[str, object]
    """What a server depends on, by its name in a message. To compare within one process."""
    has_chat_template: bool
    notes: list[str]
    recipe: dict[str, bytes]
    """What the digest has to cover."""


@functools.lru_cache(maxsize=4)  # a fine-tuner's checkpoints share one, and large ones parse slowly
def prepare_tokenizer(sources: Files, model_config: bytes) -> PreparedTokenizer:
    files = {
        name: data if name.endswith(".model") else clean_text(name, data).encode()
        for name, data in sources
    }
    config, templates = merged_config(files), chat_templates(files)
    is_by_name = isinstance(config.pop("chat_template", None), dict)
    try:
        ready = None
        if WHOLE in files:
            tokenizer = Tokenizer.from_buffer(files[WHOLE])
            added = added_tokens(files)
            ready = imitate_auto_tokenizer(tokenizer, config, added, json.loads(model_config))
        tokenizer, config = ready or _ask_transformers(files, config, model_config)
    except ModelyardError:
        raise
    except Exception as error:  # tokenizers raises the bare class
        cause = " ".join(str(error).split()).rstrip(".")
        raise PermanentError(
            "bad_tokenizer",
            f"The tokenizer in {sources[0][0]} cannot be loaded: {cause}. Save it again with "
            "save_pretrained.",
        ) from error
    # Left over from training, these would silently cut or pad every prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()

    config = {
        key: token_text(value) if key.endswith("_token") else value for key, value in config.items()
    }
    config.pop("chat_template", None)
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"  # the name that transformers 4 knows
    prepared, recipe = {WHOLE: tokenizer.to_str().encode()}, dict(sources)
    if templates.keys() == {"default"}:
        prepared[TEMPLATE] = templates["default"].encode()
    elif templates:  # with no file beside them, which would hide them all from transformers
        config["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
    prepared[CONFIG] = dump_json(config)
    if is_by_name or "chat_template" in config:  # an artifact that lacks them has another digest
        recipe["named templates"] = dump_json(templates)
    vocabulary = tokenizer.get_vocab()
    ids = (number for token, number in vocabulary.items() if token not in _BEYOND_THE_EMBEDDING)
    end_id = vocabulary.get(str(config.get("eos_token")))
    traits = {
        "its vocabulary": hash(frozenset(vocabulary.items())),
        "its special tokens": _added_tokens(tokenizer),
        "its end token": end_id,
        "how it splits and joins text": _sample(tokenizer),
    }
    size, notes = max(ids, default=-1) + 1, template_notes(files)
    return PreparedTokenizer(prepared, size, end_id, traits, "default" in templates, notes, recipe)


def _added_tokens(tokenizer: Tokenizer) -> dict[int, tuple[bool, ...]]:
    added = tokenizer.get_added_tokens_decoder().items()
    return {number: (token.special, token.lstrip, token.rstrip) for number, token in added}


def _sample(tokenizer: Tokenizer) -> tuple[list[int], str] | None:
    """Saved again, a tokenizer spells its steps otherwise, so only their effect can be compared."""
    try:
        ids = tokenizer.encode(_SAMPLE).ids
    except Exception:  # noqa: BLE001 (the bare class, if it has no token for the unknown)
        return None
    return ids, tokenizer.decode(ids, skip_special_tokens=False)


def _ask_transformers(
    files: dict[str, bytes], config: dict[str, Any], model_config: bytes
) -> tuple[Tokenizer, dict[str, Any]]:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory(prefix="modelyard-tokenizer-") as folder:
        top_level = {name: data for name, data in files.items() if "/" not in name}
        given = top_level | {CONFIG: dump_json(config), "config.json": model_config}
        for name, data in given.items():
            Path(folder, name).write_bytes(data)
        loaded: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(loaded, "backend_tokenizer"):
            raise ValueError(f"{type(loaded).__name__} has no tokenizer.json form")
        loaded.save_pretrained(Path(folder, "saved"))
        saved = Path(folder, "saved", CONFIG).read_bytes()
    return loaded.backend_tokenizer, merged_config({CONFIG: saved})
