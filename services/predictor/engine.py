"""Continuous batching: jobs join and leave between the steps of one loop."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from modelyard.services.predictor.adapters import Adapter
from modelyard.services.predictor.adapters.shelf import Shelf
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.cores import CoreShare, usable_cores
from modelyard.services.predictor.grammar import GrammarCompiler
from modelyard.services.predictor.job import Job
from modelyard.services.predictor.memory import free_memory, return_free_memory
from modelyard.services.predictor.models import Cache, Feed, LanguageModel
from modelyard.services.predictor.models.loading import load_model
from modelyard.services.predictor.options import Options
from modelyard.services.predictor.protocol import CompletionRequest, RequestError, TokenChunk
from modelyard.services.predictor.sampling import Sampling, sample
from modelyard.services.predictor.text import Vocabulary

# Below this many weights, waking a second thread costs more than it saves.
_ONE_THREAD_WEIGHTS = 5_000_000
_IDLE_SECONDS = 1.0
_FIRST_ROOM = 128  # most replies end long before max_tokens, so a cache starts with this many


@dataclass
class _Turn:
    """A running job's cache, which takes `size` bytes and holds replies up to `room` tokens."""

    cache: Cache
    room: int
    size: int


class Engine:
    """`run` and `step` belong to one thread. The other methods may be called from any."""

    def __init__(
        self, model: LanguageModel[Any], vocabulary: Vocabulary, options: Options, most_threads: int
    ) -> None:
        self.context = model.context
        self._model, self.vocabulary, self._options = model, vocabulary, options
        self._grammars = GrammarCompiler(vocabulary)
        self._most_threads = most_threads
        memory = min(model.fit.caches, free_memory(model.device))
        self._memory = max(memory, model.cache_bytes(self.context, 1, 0))
        self._arrival = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, _Turn] = {}
        self.adapters = Shelf(model, options, self._runs)

    @classmethod
    def load(cls, options: Options) -> Self:
        checkpoint = Checkpoint(options.folder)
        vocabulary = checkpoint.vocabulary()
        threads = usable_cores() if checkpoint.parameters >= _ONE_THREAD_WEIGHTS else 1
        torch.set_num_threads(1)  # loading spreads whole layers over threads instead
        return cls(load_model(checkpoint, options), vocabulary, options, threads)

    def __str__(self) -> str:
        return f"{self._model} {self._model.fit}"

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return len(self._waiting) + self.adapters.waiting

    def prepare(
        self,
        request: CompletionRequest,
        deliver: Callable[[list[TokenChunk]], None],
        adapter: Adapter | None = None,
    ) -> list[Job]:
        """Tokenize and check a request, and return a job for each of its prompts."""
        if request.n > self._options.max_num_seqs:
            raise RequestError(400, f"n: Ask for at most {self._options.max_num_seqs}.", "n")
        self.check_ids("logit_bias", list(request.logit_bias))
        self.check_ids("stop_token_ids", request.stop_token_ids)
        grammar = None
        if wanted := request.structured_outputs or request.response_format:
            field = "response_format" if request.response_format else "structured_outputs"
            grammar = self._grammars.compile(wanted, field)
        jobs = []
        for number, prompt in enumerate(request.prompts):
            ids = (
                self.vocabulary.encode(prompt, add_special_tokens=request.add_special_tokens)
                if isinstance(prompt, str)
                else prompt
            )
            self.check_ids("prompt", ids)
            length = self._reply_length(request, len(ids))
            job = Job(
                request,
                ids,
                length,
                first_index=number * request.n,
                vocabulary=self.vocabulary,
                device=self._model.device,
                deliver=deliver,
                at_once=self._samples_at_once(len(ids), request.n, min(length, _FIRST_ROOM)),
                adapter=adapter,
                grammar=grammar,
            )
            jobs.append(job)
        return jobs

    def submit(self, jobs: list[Job]) -> None:
        with self._arrival:
            if len(self._waiting) + len(jobs) > self._options.max_queued_requests:
                limit = self._options.max_queued_requests
                raise RequestError(429, f"The queue of {limit} requests is full. Try again later.")
            self._waiting += jobs
            self._arrival.notify()

    def cancel(self, jobs: list[Job]) -> None:
        with self._arrival:
            for job in jobs:
                job.cancelled = True
            self._waiting = deque(job for job in self._waiting if not job.cancelled)

    def run(self) -> NoReturn:
        share = CoreShare(self._most_threads)
        while True:
            if not self._wait_for_work(_IDLE_SECONDS):
                return_free_memory()
                self._wait_for_work(None)
            with share.busy():
                while self._running or self._waiting:
                    if (threads := share.threads()) != torch.get_num_threads():
                        torch.set_num_threads(threads)
                    self.step()

    @torch.inference_mode()
    def step(self) -> None:
        """Run one batch: a token for each sample that is replying, and some prompt tokens."""
        if self._grow():
            self._admit()
        if feeds := self._plan():
            logits = self._model.forward(list(feeds.values()))
            replying = {}
            for job, rows in zip(
                feeds, logits.split([f.logit_rows for f in feeds.values()]), strict=True
            ):
                if job.echo.wants_logits:
                    job.echo.read(rows)
                cache = feeds[job].cache
                if cache.filled < len(cache.prompt):
                    continue
                if job.max_tokens:
                    replying[job] = rows[-(len(feeds[job].samples) or 1) :]
                else:
                    job.end_with_the_prompt()
            self._sample(replying)
        for job in [job for job in self._running if job.cancelled or not job.samples]:
            self._model.close(self._running.pop(job).cache)
            with self._arrival:
                if not job.cancelled and job.next_turn():
                    self._waiting.appendleft(job)

    def _runs(self, adapter: Adapter) -> bool:
        """A job that has been cancelled may still be in the middle of a step."""
        return any(job.adapter is adapter for job in list(self._running))

    def check_ids(self, name: str, ids: list[int]) -> None:
        size = min(self.vocabulary.size, self._model.vocab_size)
        if (stray := next((id_ for id_ in ids if not 0 <= id_ < size), None)) is not None:
            message = f"{name}: Token {stray} is not in the vocabulary, which is 0 to {size - 1}."
            raise RequestError(400, message, name)

    def _reply_length(self, request: CompletionRequest, prompt_length: int) -> int:
        if not prompt_length:
            raise RequestError(400, "prompt: It is empty. Give at least one token.", "prompt")
        room = self.context - prompt_length
        length = max(room, 1) if request.max_tokens is None else request.max_tokens
        if length > room:
            message = (
                f"This model's maximum context length is {self.context} tokens, but the prompt "
                f"has {prompt_length} and max_tokens asks for {length} more. Shorten one of them."
            )
            raise RequestError(400, message, "max_tokens" if room > 0 else "prompt")
        if request.min_tokens > length:
            message = f"min_tokens: It must not be more than max_tokens, which is {length}."
            raise RequestError(400, message, "min_tokens")
        return length

    def _samples_at_once(self, prompt_length: int, n: int, length: int) -> int:
        """A share of a device serves any request, in turns. The whole device does not try to."""
        sizes = (self._model.cache_bytes(prompt_length, count, length) for count in range(2, n + 1))
        count = 1 + sum(size <= self._memory for size in sizes)
        if count < n and not self._options.memory_bytes:
            message = f"n: {n} replies of {length} tokens do not fit in memory. Ask for less."
            raise RequestError(400, message, "n")
        return count

    def _wait_for_work(self, seconds: float | None) -> bool:
        with self._arrival:
            return self._arrival.wait_for(lambda: bool(self._waiting), seconds)

    def _free(self) -> int:
        return self._memory - sum(turn.size for turn in self._running.values())

    def _grow(self) -> bool:
        """Double the room of the jobs that have filled theirs, and say whether all have room.

        A job waits for memory, oldest first. Only when all wait must the youngest give some up.
        """
        full = [job for job, turn in self._running.items() if len(job.said) > turn.room]
        for job in full:
            turn = self._running[job]
            room, read = min(2 * turn.room, job.max_tokens), len(turn.cache.prompt)
            slots = room - (read - len(job.prompt))
            size = self._model.cache_bytes(read, len(job.samples), slots)
            if size - turn.size > self._free():
                if job is full[0] and len(full) == len(self._running):
                    full[-1].postpone(keep=len(job.samples) // 2 if len(full) == 1 else 0)
                return False
            self._model.grow(turn.cache, [each.number for each in job.samples], slots)
            turn.room, turn.size = room, size
        return True

    def _admit(self) -> None:
        while True:
            with self._arrival:
                if not self._waiting:
                    return
                job = self._waiting[0]
                prompt, n = job.prompt + job.said, len(job.samples)
                slots = min(_FIRST_ROOM, job.max_tokens - len(job.said))
                size = self._model.cache_bytes(len(prompt), n, slots)
                rows = n + sum(len(each.samples) for each in self._running)
                if rows > self._options.max_num_seqs or size > self._free():
                    return
                self._waiting.popleft()
            # A prefix has kept its keys and values, but not its logits.
            cache = self._model.open(prompt, n, slots, job.adapter, reuse=job.echo.first_wanted)
            cache.is_kept = job.is_kept
            self._running[job] = _Turn(cache, len(job.said) + slots, size)
            if job.turns == 1:
                job.reused = cache.filled

    def _plan(self) -> dict[Job, Feed[Any]]:
        live = {
            job: turn.cache
            for job, turn in self._running.items()
            if job.samples and not job.cancelled and len(job.said) <= turn.room
        }
        unread = {job: len(cache.prompt) - cache.filled for job, cache in live.items()}
        feeds = {
            job: Feed.reply(cache, {each.number: each.tokens[-1] for each in job.samples})
            for job, cache in live.items()
            if not unread[job]
        }
        readers = [job for job in live if unread[job]]
        fit, longest = self._model.fit, max((len(live[j].prompt) for j in readers), default=1)
        # Replies wait for the step, so it reads less while there are any.
        budget = max(2, min(fit.step_tokens // (2 if feeds else 1), fit.step_pairs // longest))
        if any(job.echo.wants_logits for job in readers):
            budget = min(budget, fit.step_scores)
        for job, count in zip(readers, _divide(budget, [unread[j] for j in readers]), strict=True):
            if count:
                feeds[job] = Feed.prompt(live[job], count, scored_from=job.echo.first_wanted)
        # Replies on neighbouring adapters share their products, if no prompt comes between them.
        order = sorted(feeds, key=lambda j: (unread[j] > 0, j.adapter.offset if j.adapter else -1))
        return {job: feeds[job] for job in order}

    def _sample(self, logits: dict[Job, Tensor]) -> None:
        # A prompt ends in one row of logits, from which all its samples draw.
        raw = {job: rows.expand(len(job.samples), -1) for job, rows in logits.items()}
        alike: dict[Sampling, dict[Job, Tensor]] = defaultdict(dict)
        for job, rows in raw.items():
            with job.failing_alone():
                adjusted = job.adjust(rows[:, : self.vocabulary.size])
                alike[job.sampling][job] = adjusted
        for sampling, scores in alike.items():
            generators = [each.generator for job in scores for each in job.samples]
            tokens = iter(sample(torch.cat([*scores.values()]), sampling, generators).tolist())
            for job in scores:
                with job.failing_alone():
                    job.advance([next(tokens) for _ in job.samples], raw[job])


def _divide(budget: int, unread: list[int]) -> list[int]:
    """Share a step's prompt tokens among prompts, which are given oldest first.

    Half go to the oldest, so that none starves. The rest go to those nearest their end, so that
    a short prompt does not wait for a long one.
    """
    shares = [min(count, budget // 2) if i == 0 else 0 for i, count in enumerate(unread)]
    for i in sorted(range(len(unread)), key=unread.__getitem__):
        shares[i] += min(unread[i] - shares[i], budget - sum(shares))
    return shares
