"""Ends a text at its first stop word, whether it comes whole or piece by piece."""

from collections.abc import Sequence


def find_stop(text: str, words: Sequence[str]) -> tuple[int, int] | None:
    """The start and end of the stop word that is complete first, as a server would meet it."""
    found = [(start + len(word), start) for word in words if (start := text.find(word)) >= 0]
    return min(found)[::-1] if found else None


class StopFilter:
    """Lets a stream's text through, holding back what may turn out to begin a stop word."""

    def __init__(self, words: Sequence[str]) -> None:
        self._words = words
        self._beginnings = {word[:end] for word in words for end in range(1, len(word))}
        self._longest = max(map(len, words), default=0)
        self._held = ""
        self.word: str | None = None
        """The one that it has stopped at."""

    @property
    def stopped(self) -> bool:
        return self.word is not None

    def feed(self, piece: str, *, last: bool) -> str:
        """The text that is now safe to show. Feed no more once `stopped` is set."""
        text = self._held + piece
        if stop := find_stop(text, self._words):
            self.word = text[stop[0] : stop[1]]
            return text[: stop[0]]
        tail = range(max(0, len(text) - self._longest), len(text))
        doubtful = (at for at in tail if text[at:] in self._beginnings)
        safe = len(text) if last else next(doubtful, len(text))
        self._held = text[safe:]
        return text[:safe]
