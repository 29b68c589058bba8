"""What bounds a request on OpenAI's routes: the context, and what the submitter chose."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from modelyard.errors import PermanentError
from modelyard.inference.samples import Candidate
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.record import Record


@dataclass(frozen=True)
class Limits:
    stored: Record

    @cached_property
    def record(self) -> Record:
        """Without Chaiverse's role-play defaults."""
        record = self.stored
        if self._is_as_released or record.preset != "chaiverse":
            return record
        lifted = {"stopping_words": [], "top_k": 0} | ({} if record.reward_repo else {"best_of": 1})
        unchosen = {name: value for name, value in lifted.items() if not self.binds(name)}
        params = record.generation_params.model_copy(update=unchosen)
        whole_turns = {} if self.binds("stopping_words") else {"preset": "assistant"}
        return with_fields(record, generation_params=params, **whole_turns)

    def binds(self, parameter: str) -> bool:
        chosen = self.stored.submission.generation_params.model_fields_set
        return self._is_as_released or parameter in chosen

    def room_after(self, prompt_tokens: int) -> int:
        """The tokens left for a reply. Raises a PermanentError if there are none."""
        record = self.stored
        if prompt_tokens >= record.context:
            raise PermanentError(
                "context_length_exceeded",
                f"The prompt has {prompt_tokens} tokens, and the maximum context length of "
                f"{record.submission_id} is {record.context} tokens, for the prompt and its reply "
                "together. Send a shorter prompt.",
            )
        return record.context - prompt_tokens

    def reply_tokens(self, prompt_tokens: int, asked: int | None) -> int:
        room = self.room_after(prompt_tokens)
        own = self.stored.max_output_tokens if self.binds("max_output_tokens") else room
        return min(room, own, asked or room)

    def notes(
        self,
        replies: Iterable[Candidate],
        used: GenerationParams,
        asked: int | None,
        own_stop: bool,
    ) -> list[str]:
        """How replies were cut, other than as the caller `asked`, or at the caller's `own_stop`."""
        notes, most = [], used.max_output_tokens
        for reply in replies:
            if reply.lapse:
                notes.append(reply.lapse)
            if reply.finish_reason == "length" and most != asked:
                own = self.binds("max_output_tokens") and most == self.stored.max_output_tokens
                by_own = f"The reply was cut at the submission's max_output_tokens, {most}."
                notes.append(by_own if own else self.cut_by_context(most))
            if reply.stop_word in used.stopping_words and not own_stop:
                notes.append(
                    f"The reply was cut at {reply.stop_word!r}, one of the submission's "
                    "stopping_words. A request's own stop replaces them."
                )
        return list(dict.fromkeys(notes))

    def cut_by_context(self, tokens: int) -> str:
        context = self.stored.context
        return f"The reply was cut at {tokens} tokens, where the context of {context} ends."

    @property
    def _is_as_released(self) -> bool:
        """What release 0.1.0 stored or started keeps all its limits."""
        record = self.stored
        return record.preset is None or record.service is None or record.service.context is None
