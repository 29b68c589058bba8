"""Tokens to text and back: never half a character, and never part of a stop string."""

from collections.abc import Iterable, Sequence

from tokenizers import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 6
_MAX_PENDING_TOKENS = 16


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, eos_ids: Iterable[int]) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self.eos_ids = frozenset(eos_ids)
        self.size: int = max(tokenizer.get_vocab().values()) + 1
        added = tokenizer.get_added_tokens_decoder()
        self.special = {token.content: id_ for id_, token in added.items() if token.special}
        self.special_ids = frozenset(self.special.values())

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Unlike `encode`, the batch call lets go of the interpreter's lock.
        [encoding] = self._tokenizer.encode_batch_fast([text], False, add_special_tokens)
        return list(encoding.ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def piece(self, id_: int) -> str | None:
        """The token as the tokenizer's own file spells it."""
        piece: str | None = self._tokenizer.id_to_token(id_)
        return piece

    def to_json(self) -> str:
        return str(self._tokenizer.to_str())


class Detokenizer:
    """Decodes one reply, a token at a time.

    Tokens are decoded after a few earlier ones, since decoders drop a text's leading space.
    """

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special: bool) -> None:
        self._decode = vocabulary.decode
        self._skipped = vocabulary.special_ids if skip_special else frozenset()
        self._context = [id_ for id_ in prompt[-_CONTEXT_TOKENS:] if id_ not in self._skipped]
        self._pending: list[int] = []

    def add(self, token: int) -> str:
        """Return the text that this token completes."""
        if token in self._skipped:
            return ""
        self._pending.append(token)
        text = self._text_of(self._pending)
        # A long run of invalid bytes is never going to become a character.
        if text.endswith(_INCOMPLETE) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """Return what is pending, without the character that the reply's end cut short."""
        text = self._text_of(self._pending).rstrip(_INCOMPLETE)
        self._pending = []
        return text

    def spell(self, token: int) -> str:
        """Return the text that `token` would add by itself, leaving the reply as it is."""
        return self._text_of([token])

    def _text_of(self, tokens: list[int]) -> str:
        before = self._decode(self._context)
        after = self._decode(self._context + tokens)
        return after[len(before) :] if after.startswith(before) else self._decode(tokens)


class StopStrings:
    """Cuts a growing text at its first stop string, and holds back what may become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None

    def add(self, piece: str, *, armed: bool = True) -> str:
        """Return the text that is now safe to show. Only an `armed` piece can end a match."""
        text, old = self._held + piece, len(self._held)
        if armed:
            starts = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
            if found := [(start, stop) for start, stop in starts if start >= 0]:
                start, self.matched = min(found)
                self._held = ""
                return text[:start]
        safe = next((i for i in range(len(text)) if self._begins_a_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, tail: str) -> bool:
        return tail[0] in self._initials and any(stop.startswith(tail) for stop in self._stops)
