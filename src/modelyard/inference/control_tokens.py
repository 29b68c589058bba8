"""Keeps a template's control tokens apart from the same characters in what people wrote.

The tokenizer is told to read every control token as plain text, and is given an alias for each.
Only a template's control tokens are rewritten to their aliases. Aliases are made of Unicode
noncharacters, which exist for such private use, and which `clean` takes out of people's text.
"""

import re
from collections.abc import Mapping

from tokenizers import AddedToken, Tokenizer

_GUARD, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_ALIAS = re.compile(f"{_OPEN}(\\d+){_CLOSE}")
_UNUSABLE = re.compile(f"[{_OPEN}{_CLOSE}\ud800-\udfff]")


def clean(text: str) -> str:
    """Replace what is not text: our own markers, and lone surrogates, which JSON lets through."""
    return _UNUSABLE.sub("\ufffd", text).replace(_GUARD, "\ufffd")


class ControlTokens:
    """Takes over a tokenizer, and encodes marked text with it."""

    def __init__(self, tokenizer: Tokenizer, tokens: Mapping[int, AddedToken]) -> None:
        self._tokenizer = tokenizer
        self._text = {id_: token.content for id_, token in tokens.items()}
        self.ids = {text: id_ for id_, text in self._text.items()}
        longest_first = sorted(self.ids, key=len, reverse=True)
        any_token = "|".join(map(re.escape, longest_first)) or "(?!)"
        self._pattern = re.compile(f"(?:{any_token})(?!{_GUARD})")
        self._beginnings = {text[:end] for text in self.ids for end in range(1, len(text))}
        self._longest = max(map(len, self.ids), default=0)

        tokenizer.add_special_tokens([AddedToken(text, special=True) for text in self.ids])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(_alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for id_, token in tokens.items()
            ]
        )
        self._real_id = {tokenizer.token_to_id(_alias(id_)): id_ for id_ in tokens}

    def guard(self, text: str) -> str:
        """Clean text, in a form that can go through a template and still be passed over by `mark`.

        The beginning of a control token at the text's end is guarded too, lest what follows
        complete it.
        """
        text = self._pattern.sub(lambda found: _GUARD.join(found[0]) + _GUARD, text)
        end = len(text.rstrip())
        if any(text[start:end] in self._beginnings for start in range(end)[-self._longest :]):
            return text[:end] + _GUARD + text[end:]
        return text

    def mark(self, template_text: str) -> str:
        """Rewrite each control token that is not guarded to its alias."""
        text = _UNUSABLE.sub("\ufffd", template_text)
        marked = self._pattern.sub(lambda found: _alias(self.ids[found[0]]), text)
        return marked.replace(_GUARD, "")

    def unmark(self, marked: str) -> str:
        return _ALIAS.sub(lambda found: self._text[int(found[1])], marked)

    def encode(self, marked: str) -> list[int]:
        # Unlike `encode`, the batch call lets go of the GIL.
        (encoding,) = self._tokenizer.encode_batch_fast([marked], add_special_tokens=False)
        ids: list[int] = []
        for id_ in encoding.ids:
            if id_ in self._text and self._text[id_] in marked:
                # A Unigram vocabulary holds its control tokens as ordinary pieces too.
                ids += self._spell(self._text[id_])
            else:
                ids.append(self._real_id.get(id_, id_))
        return ids

    def _spell(self, text: str) -> list[int]:
        return [token.id for letter in text for token in self._tokenizer.model.tokenize(letter)]


def _alias(id_: int) -> str:
    return f"{_OPEN}{id_}{_CLOSE}"
