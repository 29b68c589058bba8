"""Keeps a template's control tokens apart from the same characters in what people wrote.

The tokenizer is told to read every control token as plain text, and is given an alias for each.
Only a template's control tokens are rewritten to their aliases. Aliases are made of Unicode
noncharacters, which exist for such private use, and which `clean` takes out of people's text.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import groupby, pairwise

from tokenizers import AddedToken, Tokenizer

_GUARD, _OPEN, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_QUOTED_GUARD = "\\ufdd0"  # what JSON in ASCII, and Python's repr, make of it
_ALIAS = re.compile(f"{_OPEN}(\\d+){_CLOSE}")
_UNUSABLE = re.compile(f"[{_OPEN}{_CLOSE}\ud800-\udfff]")
_BRACKET = re.compile(r"[<>\[\]]")
_SUSPECT = re.compile(f"[<>\\[\\]\\\\{_GUARD}{_OPEN}{_CLOSE}\ud800-\udfff]")
_TAG = re.compile(r"""[<\[](?:[^\n<>\[\]{}'"\\]{1,40}[>\]]|[^\s<>\[\]{}'"\\]{3,})""")
_LONGEST_STRETCH = 2**17
_WORD_END = re.compile(r".*\w(?=[ \n])", re.DOTALL)


def clean(text: str) -> str:
    """Replace what is not text: our own markers, and lone surrogates, which JSON lets through."""
    return _UNUSABLE.sub("\ufffd", text).replace(_GUARD, "\ufffd")


class ControlTokens:
    """Takes over a tokenizer, and encodes marked text with it. `source` is its templates' text."""

    def __init__(
        self, tokenizer: Tokenizer, tokens: Mapping[int, AddedToken], source: str = ""
    ) -> None:
        self._tokenizer = tokenizer
        self._text = {id_: token.content for id_, token in tokens.items()}
        self.ids = {text: id_ for id_, text in self._text.items()}
        self._pattern = re.compile(f"(?:{_any_of(self.ids)})(?!{_GUARD})")
        self._unbracketed = re.compile(_any_of(t for t in self.ids if not _BRACKET.search(t)))
        self._names = {text.strip("<>[]|/") for text in self.ids}
        # Tags that are no control tokens stay whole, for a template that looks for them.
        beginnings = {text[:end] for text in self.ids for end in range(len(text) + 1)}
        self._tags = frozenset(
            tag for tag in _TAG.findall(source) if tag not in beginnings and not self.found(tag)
        )
        # A token that swallows the white space before it cannot be parted from that.
        greedy = "|".join(str(id_) for id_, token in tokens.items() if token.lstrip)
        self._piece_start = re.compile(f"{_OPEN}(?!(?:{greedy}){_CLOSE})")
        self._lead = next((_alias(id_) for id_, token in tokens.items() if not token.rstrip), "")

        tokenizer.add_special_tokens([AddedToken(text, special=True) for text in self.ids])
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(_alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for id_, token in tokens.items()
            ]
        )
        self._real_id = {tokenizer.token_to_id(_alias(id_)): id_ for id_ in tokens}

    def found(self, text: str) -> list[str]:
        """The control tokens that a text spells, in order."""
        return self._pattern.findall(text)

    def guard(self, text: str, spared: frozenset[str] = frozenset()) -> str:
        """Clean text, in a form that can go through a template and still be passed over by `mark`.

        Every bracket is guarded, but for those of `spared`: a template may join two texts, or cut
        the middle out of one, and so complete a control token that nobody wrote whole.
        """
        if not _SUSPECT.search(text) and not self._unbracketed.search(text):
            return text
        text = clean(text).replace(_QUOTED_GUARD, f"\\{_GUARD}{_QUOTED_GUARD[1:]}")
        pieces = _splitter(self._tags, spared).split(text)
        pieces[::2] = map(self._guard_all, pieces[::2])
        return "".join(pieces)

    def guard_name(self, name: str) -> str:
        """As `guard`, for a text that a template may put between brackets of its own."""
        return self.guard(name) + _GUARD * (name.strip("|/") in self._names)

    def mark(self, template_text: str) -> str:
        """Rewrite each control token that is not guarded to its alias."""
        text = _UNUSABLE.sub("\ufffd", template_text)
        marked = self._pattern.sub(lambda found: _alias(self.ids[found[0]]), text)
        return marked.replace(_GUARD, "")

    def mark_written(self, text: str) -> str:
        """As `mark`, for what a template made of guarded text."""
        return self.mark(text.replace(_QUOTED_GUARD, _GUARD))

    def unmark(self, marked: str) -> str:
        return _ALIAS.sub(lambda found: self._text[int(found[1])], marked)

    def pieces(self, marked: str) -> list[str]:
        """Parts that are encoded alone as they are together, so that their ids can be kept."""
        starts = [0, *(found.start() for found in self._piece_start.finditer(marked))]
        return [marked[start:end] for start, end in pairwise([*starts, len(marked)])]

    def encode(self, marked: str) -> list[int]:
        """In stretches, as the tokenizer needs hundreds of bytes for each character in hand."""
        ids: list[int] = []
        start = 0
        while start < len(marked):
            end = start + _LONGEST_STRETCH
            if end < len(marked):
                word = _WORD_END.match(marked, end - 1024, end)
                alias = marked.rfind(_OPEN, end - 16, end)
                end = word.end() if word else end if alias < 0 else alias
            ids += self._encode_after(marked[start - 1 : start], marked[start:end])
            start = end
        return ids

    def encode_further(self, marked: str) -> list[int]:
        """For text that goes on from a prompt, and so takes no space before it."""
        return self._encode_after(self._lead, marked)

    def _guard_all(self, text: str) -> str:
        text = self._unbracketed.sub(lambda found: _GUARD.join(found[0]) + _GUARD, text)
        for opening, closing in ("<>", "[]"):
            text = text.replace(opening, opening + _GUARD).replace(closing, _GUARD + closing)
        return text

    def _encode_after(self, lead: str, text: str) -> list[int]:
        """Some tokenizers put a space before a text, which the lead then takes in its place."""
        ids, ahead = self._encode(lead + text), self._encode(lead) if lead else []
        return ids[len(ahead) :] if ids[: len(ahead)] == ahead else self._encode(text)

    def _encode(self, marked: str) -> list[int]:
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


def _any_of(texts: Iterable[str]) -> str:
    """The longest that matches. Grouped by their start, or thousands would be tried at each `<`."""
    groups = groupby(sorted(texts, reverse=True), key=lambda text: text[:2])
    options = (
        f"{re.escape(start)}(?:{'|'.join(re.escape(text[2:]) for text in group)})"
        for start, group in groups
    )
    return "|".join(options) or "(?!)"


@lru_cache(maxsize=256)
def _splitter(tags: frozenset[str], spared: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"({_any_of(tags | spared)})")
