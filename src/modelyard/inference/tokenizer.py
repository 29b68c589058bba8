"""A model's tokenizer, special tokens and chat template, read from its artifact's small files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer

from modelyard.errors import PermanentError
from modelyard.inference.chat_template import ChatTemplate
from modelyard.inference.control_tokens import ControlTokens, clean

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
)


class ChatTokenizer:
    """Safe to share between threads. Building one takes a while, so keep it."""

    chat_template: ChatTemplate | None
    bos_id: int | None
    """The token that opens every prompt, or None if the model uses none."""
    eos_ids: tuple[int, ...]
    """Every token that ends a reply."""
    control: ControlTokens

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._tokenizer = _read_tokenizer(files)
        settings = _read_json(files, "tokenizer_config.json")
        named = {
            key: text
            for key, value in settings.items()
            if key.endswith("_token") and (text := _token_text(value))
        }
        source = _template_source(files, settings)
        self.chat_template = ChatTemplate(source, named) if source else None
        self.bos_id = self._find_bos(named, settings, source)
        self.eos_ids = self._find_eos(named, files)
        self.control = ControlTokens(self._tokenizer, self._find_control(named, settings, source))

    @classmethod
    def from_folder(cls, path: Path) -> Self:
        """Blocks."""
        found = (path / name for name in TOKENIZER_FILES if (path / name).is_file())
        return cls({file.name: file.read_bytes() for file in found})

    def encode(self, text: str) -> list[int]:
        """The ids of plain text: no BOS, and no control token, whatever the text spells."""
        return self.control.encode(clean(text))

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def ordinary_ids(self) -> list[int]:
        """Every token of the trained vocabulary that is no control token."""
        size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        return sorted(set(range(size)) - {*self.control.ids.values(), *self.eos_ids})

    def _id(self, token: str | None) -> int | None:
        return self._tokenizer.token_to_id(token) if token else None

    def _find_bos(self, named: dict[str, str], settings: dict[str, Any], source: str) -> int | None:
        probe = self._tokenizer.encode("a")
        if probe.special_tokens_mask[:1] == [1]:
            return int(probe.ids[0])
        if settings.get("add_bos_token") or "bos_token" in source:
            return self._id(named.get("bos_token"))
        return None

    def _find_eos(self, named: dict[str, str], files: Mapping[str, bytes]) -> tuple[int, ...]:
        listed = _read_json(files, "generation_config.json").get("eos_token_id")
        if listed is None:
            listed = _read_json(files, "config.json").get("eos_token_id")
        ids = [
            self._id(named.get("eos_token")),
            *(listed if isinstance(listed, list) else [listed]),
        ]
        size = self._tokenizer.get_vocab_size()
        return tuple(dict.fromkeys(id_ for id_ in ids if isinstance(id_, int) and 0 <= id_ < size))

    def _find_control(
        self, named: dict[str, str], settings: dict[str, Any], source: str
    ) -> dict[int, AddedToken]:
        """Special tokens, and the role markers that a fine-tuner added without calling them so."""
        added = self._tokenizer.get_added_tokens_decoder()
        control = {
            id_: token
            for id_, token in added.items()
            if token.special or (token.content.startswith(("<", "[")) and token.content in source)
        }
        declared = list(named.values())
        for key in ("additional_special_tokens", "extra_special_tokens"):
            if isinstance(more := settings.get(key), list):
                declared += filter(None, map(_token_text, more))
        for text in declared:
            # A lone character, such as a newline named as EOS, is ordinary text as well.
            if len(text) > 1 and (id_ := self._id(text)) is not None:
                control[id_] = added.get(id_) or AddedToken(text)
        return control


def _unreadable(name: str, cause: object) -> PermanentError:
    return PermanentError(
        "bad_tokenizer",
        f"The model's {name} cannot be read: {cause}. Save the model and its tokenizer again "
        "with save_pretrained, and resubmit.",
    )


def _read_text(files: Mapping[str, bytes], name: str) -> str:
    data = files.get(name, b"")
    try:
        return data.decode(json.detect_encoding(data))  # drops a byte order mark
    except UnicodeDecodeError as error:
        raise _unreadable(name, "it is not UTF-8 text") from error


def _read_json(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    try:
        content = json.loads(_read_text(files, name) or "{}")
    except ValueError as error:
        raise _unreadable(name, error) from error
    if not isinstance(content, dict):
        raise _unreadable(name, "it is not a JSON object")
    return content


def _read_tokenizer(files: Mapping[str, bytes]) -> Tokenizer:
    if not (text := _read_text(files, "tokenizer.json")):
        raise _unreadable("tokenizer.json", "it is missing or empty")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise _unreadable("tokenizer.json", error) from error
    # A training run often leaves these two switched on in the saved file.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _token_text(value: object) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _template_source(files: Mapping[str, bytes], settings: dict[str, Any]) -> str:
    source = _read_text(files, "chat_template.jinja") or settings.get("chat_template") or ""
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        source = {entry.get("name"): entry.get("template") for entry in source}
    if isinstance(source, dict):
        source = source.get("default") or next(iter(source.values()))
    if not isinstance(source, str):
        raise _unreadable("tokenizer_config.json", "its chat_template is not text")
    return source if source.strip() else ""
