"""Tells a thinking model's reasoning from its answer."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Thinking:
    """The texts between which a reply may reason before it answers."""

    opening: str
    closing: str
    begun: bool = False
    """The prompt has opened the reasoning already."""

    @classmethod
    def after(cls, prompt: str, opening: str, closing: str, continued: str = "") -> Self | None:
        """None if the prompt leaves no room for it. `continued` is the reply's given beginning."""
        if prompt.rstrip().endswith(closing.rstrip()):
            return None
        if continued.strip():
            unclosed = continued.rfind(opening) > continued.rfind(closing)
            return cls(opening, closing, begun=True) if unclosed else None
        return cls(opening, closing, begun=prompt.rstrip().endswith(opening.rstrip()))

    def split(self, text: str, *, last: bool) -> tuple[str, int | None]:
        """The reasoning that is certain so far, and where the answer starts, if it has."""
        reasoning, rest = "", text.lstrip()
        if self.begun or rest.startswith(self.opening):
            if self.opening.startswith(rest) and not last:
                return "", None
            reasoning, closed, rest = rest.removeprefix(self.opening).partition(self.closing)
            if not closed:
                return (
                    reasoning if last else _less_start_of(self.closing, reasoning)
                ).strip(), None
        elif self.opening.startswith(rest) and not last:
            return "", None
        rest = rest.lstrip()
        return reasoning.strip(), len(text) - len(rest) if rest or last else None


def _less_start_of(mark: str, text: str) -> str:
    starts = (mark[:length] for length in range(len(mark) - 1, 0, -1))
    return text.removesuffix(next(filter(text.endswith, starts), ""))
