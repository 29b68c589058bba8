"""A model's tokenizer, special tokens and chat template, read from its artifact's small files."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer

from modelyard.errors import PermanentError
from modelyard.inference.chat_template import QUESTION, ChatTemplate
from modelyard.inference.control_tokens import ControlTokens, clean
from modelyard.inference.markup import Markup, thinking_among
from modelyard.inference.messages import Chat, bad_request

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
)

# A template may put these together from a message's role, and never spell them.
_ROLE_MARKER = re.compile(
    r"[<\[]\W*(?:system|developer|user|assistant|tool)\W*[>\]]", re.IGNORECASE
)


class ChatTokenizer:
    """Safe to share between threads. Building one takes a while, so keep it."""

    chat_template: ChatTemplate | None
    """The default one."""
    bos_id: int | None
    """The token that opens a formatter's prompts, or None if the model uses none."""
    eos_ids: tuple[int, ...]
    """Every token that the model's settings name as the end of a reply."""
    vocabulary_size: int
    control: ControlTokens

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._tokenizer = _read_tokenizer(files)
        settings = _read_json(files, "tokenizer_config.json")
        named = _named_tokens(settings)
        sources = _template_sources(files, settings)
        source = "\n".join(sources.values())
        self.vocabulary_size = self._tokenizer.get_vocab_size()
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._added = [each.content for each in added]
        self._special = [each.content for each in added if each.special]
        self.bos_id = self._find_bos(named, settings, source)
        self.eos_ids = self._find_eos(named, files)
        control = self._find_control(named, settings, source)
        self.control = ControlTokens(self._tokenizer, control, source)
        self._templates = {name: ChatTemplate(text, named) for name, text in sources.items()}
        self.chat_template = self._templates.get("default") or next(
            iter(self._templates.values()), None
        )
        self._markup = {
            template: Markup(template, self.control, self._added, self.eos_ids)
            for template in self._templates.values()
        }

    @classmethod
    def from_folder(cls, path: Path) -> Self:
        """Blocks."""
        found = (path / name for name in TOKENIZER_FILES if (path / name).is_file())
        return cls({file.name: file.read_bytes() for file in found})

    def encode(self, text: str) -> list[int]:
        """The ids of plain text: no BOS, and no control token, whatever the text spells."""
        return self.control.encode(clean(text))

    def encode_markup(self, text: str) -> list[int]:
        """The ids of template text within a prompt: control tokens are their ids, with no BOS."""
        return self.control.encode_further(self.control.mark(text))

    def encode_raw(self, text: str, add_special_tokens: bool) -> list[int]:
        """The ids that transformers' `tokenizer(text)` gives."""
        before, after = self._around if add_special_tokens else ([], [])
        return before + self.control.encode(self.control.mark(text)) + after

    def template_for(self, chat: Chat) -> ChatTemplate | None:
        """The one that it names, else `tool_use` if it has tools, else the default."""
        if chat.template is None:
            for_tools = None if chat.tools is None else self._templates.get("tool_use")
            return for_tools or self.chat_template
        if chat.template not in self._templates:
            raise bad_request(
                f"The model has no chat template named {chat.template[:64]!r}. Leave chat_template "
                f"out, or give one of its names: {', '.join(self._templates) or 'it has none'}."
            )
        return self._templates[chat.template]

    def markup(self, template: ChatTemplate) -> Markup:
        return self._markup[template]

    def turn_ends(self) -> tuple[int, ...]:
        """`eos_ids`, and the tokens with which the templates end the assistant's turn. Blocks."""
        ends = (self.control.ids[end] for each in self._markup.values() for end in each.turn_ends)
        return tuple(dict.fromkeys([*self.eos_ids, *ends]))

    def thinking(self) -> tuple[str, str] | None:
        """The texts that open and close reasoning, if the model has any. Blocks."""
        if self.chat_template is None:
            return self._thinking_tokens
        return self.markup(self.chat_template).thinking

    @cached_property
    def special_tokens(self) -> re.Pattern[str]:
        """Those that a server leaves out of a reply's text."""
        longest_first = sorted(self._special, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def ordinary_ids(self) -> list[int]:
        """Every token of the trained vocabulary that is no control token."""
        size = self._tokenizer.get_vocab_size(with_added_tokens=False)
        return sorted(set(range(size)) - {*self.control.ids.values(), *self.eos_ids})

    @cached_property
    def _thinking_tokens(self) -> tuple[str, str] | None:
        return thinking_among(" ".join(self._added))

    @cached_property
    def _around(self) -> tuple[list[int], list[int]]:
        """What the tokenizer adds before and after a text."""
        probe = self._tokenizer.encode("a")
        own = [at for at, added in enumerate(probe.special_tokens_mask) if not added] or [0]
        return probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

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
            if token.special
            or (token.content.startswith(("<", "[")) and token.content in source)
            or (source and _ROLE_MARKER.fullmatch(token.content))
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


def check_template(files: Mapping[str, bytes]) -> None:
    """Raises a PermanentError if the model's usual template could write no prompt. Blocks."""
    settings = _read_json(files, "tokenizer_config.json")
    if source := _template_sources(files, settings).get("default"):
        ChatTemplate(source, _named_tokens(settings)).write(Chat([QUESTION]))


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


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """`bos_token` and its like, which templates have as variables."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    for key in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(more := settings.get(key), dict):
            named |= more
    return {key: text for key, value in named.items() if (text := _token_text(value))}


def _template_sources(files: Mapping[str, bytes], settings: dict[str, Any]) -> dict[str, str]:
    saved = settings.get("chat_template") or {}
    if isinstance(saved, list) and all(isinstance(entry, dict) for entry in saved):
        saved = {str(entry.get("name")): entry.get("template") for entry in saved}
    sources = saved if isinstance(saved, dict) else {"default": saved}
    if default := _read_text(files, "chat_template.jinja"):
        sources = sources | {"default": default}
    if not all(isinstance(source, str) for source in sources.values()):
        raise _unreadable("tokenizer_config.json", "its chat_template is not text")
    return {name: source for name, source in sources.items() if source.strip()}
