"""A reward model: a sequence classifier that reads a conversation and a reply."""

import json
import threading
from collections.abc import Sequence

from modelyard.inference.prompts import build_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Formatter, GenerationParams
from modelyard.schemas.score import Ranking
from modelyard.services.scorer.classifier import Classifier, Row

_PROBE = "a"


class RewardModel:
    """Everything here blocks."""

    def __init__(self, model: Classifier) -> None:
        self._model = model
        loaded = model.tokenizer
        # Through transformers, since older reward models come without a tokenizer.json.
        named = {**loaded.special_tokens_map, "chat_template": loaded.chat_template}
        self._tokenizer = ChatTokenizer(
            {
                "tokenizer.json": loaded.backend_tokenizer.to_str().encode(),
                "tokenizer_config.json": json.dumps(named).encode(),
            }
        )
        probe = loaded(_PROBE, return_special_tokens_mask=True)
        last_word = max(at for at, mask in enumerate(probe["special_tokens_mask"]) if not mask)
        self._closing: list[int] = probe["input_ids"][last_word + 1 :]

    def rank(
        self,
        conversation: Conversation,
        formatter: Formatter | None,
        replies: Sequence[str],
        stop: threading.Event,
    ) -> Ranking:
        """The reward is the only logit, or else the log-odds of the last label."""
        rows, texts = self._inputs(conversation, formatter, replies)
        logits = self._model.logits(rows, stop)
        rewards = logits[:, -1]
        if logits.shape[1] > 1:
            rewards = rewards - logits[:, :-1].logsumexp(-1)
        return Ranking(rewards=rewards.tolist(), best_input=texts[int(rewards.argmax())])

    def _inputs(
        self, conversation: Conversation, formatter: Formatter | None, replies: Sequence[str]
    ) -> tuple[list[Row], list[str]]:
        tokenizer, loaded, limit = self._tokenizer, self._model.tokenizer, self._model.max_tokens
        templated = formatter is None and tokenizer.chat_template is not None
        closing = self._closing or (list(tokenizer.eos_ids[:1]) if templated else [])
        # A formatter such as "{bot_name}:" leaves the space to the reply, which has lost it.
        spaced = not templated and (formatter or Formatter()).response_template.endswith(":")
        endings = [f" {reply}" if spaced else reply for reply in replies]
        tails = [tokenizer.encode(ending)[: limit // 2] + closing for ending in endings]
        # Every reply gets the same context, or the shorter would be read with more of it.
        room = limit - max(map(len, tails)) - loaded.num_special_tokens_to_add(pair=True)
        params = GenerationParams(max_input_tokens=max(1, room))
        prompt = build_prompt(conversation, formatter, params, tokenizer)
        texts = [prompt.text + ending for ending in endings]
        if formatter is None and not templated and loaded.sep_token is not None:
            # Cross-encoders are trained on a question and an answer, as two segments.
            pairs = (
                loaded(prompt.text, each, truncation=True, max_length=limit) for each in replies
            )
            return list(pairs), texts
        return [{"input_ids": prompt.token_ids + tail} for tail in tails], texts
