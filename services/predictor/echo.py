"""What a choice says of its prompt before its own first token."""

from torch import Tensor

from modelyard.services.predictor.protocol import CompletionRequest, Opening
from modelyard.services.predictor.scores import describe, score
from modelyard.services.predictor.text import Detokenizer, Vocabulary


class Echo:
    """Fills in `opening` a few tokens at a time, so that no logits outlive their step."""

    def __init__(
        self,
        request: CompletionRequest,
        prompt: list[int],
        text: str | None,
        vocabulary: Vocabulary,
    ) -> None:
        if not request.echo or request.return_token_ids:  # as in vLLM, the ids replace the text
            text = ""
        self.opening = Opening(prompt, vocabulary.decode(prompt) if text is None else text, [])
        self._best = request.logprobs or 0
        by_id = request.return_tokens_as_token_ids
        self._speller = None if by_id else Detokenizer(vocabulary, [], skip_special=False)
        if request.echo and request.logprobs is not None:
            for token in prompt[: max(1, request.score_from)]:
                self._add(token, {})

    @property
    def wants_logits(self) -> bool:
        return 0 < len(self.opening.logprobs) < len(self.opening.token_ids)

    @property
    def first_wanted(self) -> int | None:
        """The position of the next logits that it needs."""
        return len(self.opening.logprobs) - 1 if self.wants_logits else None

    def read(self, logits: Tensor) -> None:
        """Take the logits of the prompt's next positions. Each scores the token after it."""
        tokens = self.opening.token_ids[len(self.opening.logprobs) :][: len(logits)]
        for each in zip(tokens, score(tokens, logits[: len(tokens)], self._best), strict=True):
            self._add(*each)

    def _add(self, token: int, scores: dict[int, float]) -> None:
        said = self.opening.logprobs
        said.append(describe(token, scores, self._speller, said[-1] if said else None))
        if self._speller:
            self._speller.add(token)
