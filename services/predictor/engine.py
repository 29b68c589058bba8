"""Continuous batching: jobs join and leave between the steps of one loop."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from modelyard.services.predictor.adapters import Adapter
from modelyard.services.predictor.adapters.shelf import Shelf
from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.cores import CoreShare, usable_cores
from modelyard.services.predictor.job import Job
from modelyard.services.predictor.memory import free_memory, return_free_memory
from modelyard.services.predictor.models import Cache, Feed, LanguageModel
from modelyard.services.predictor.models.loading import load_model
from modelyard.services.predictor.options import Options
from modelyard.services.predictor.protocol import CompletionRequest, RequestError, TokenChunk
from modelyard.services.predictor.sampling import sample
from modelyard.services.predictor.text import Vocabulary

# Below this many weights, waking a second thread costs more than it saves.
_ONE_THREAD_WEIGHTS = 5_000_000
_IDLE_SECONDS = 1.0


class Engine:
    """`run` and `step` belong to one thread. The other methods may be called from any."""

    def __init__(
        self, model: LanguageModel[Any], vocabulary: Vocabulary, options: Options, most_threads: int
    ) -> None:
        self.context = model.context
        self._model, self._vocabulary, self._options = model, vocabulary, options
        self._most_threads = most_threads
        memory = min(model.fit.caches, free_memory(model.device))
        self._memory = max(memory, model.cache_bytes(self.context, 1, 0))
        self._arrival = threading.Condition()
        self._waiting: deque[Job] = deque()
        self._running: dict[Job, Cache] = {}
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
        self._check_ids("logit_bias", list(request.logit_bias))
        self._check_ids("stop_token_ids", request.stop_token_ids)
        jobs = []
        for number, prompt in enumerate(request.prompts):
            ids = (
                self._vocabulary.encode(prompt, add_special_tokens=request.add_special_tokens)
                if isinstance(prompt, str)
                else prompt
            )
            self._check_ids("prompt", ids)
            length = self._reply_length(request, len(ids))
            job = Job(
                request,
                ids,
                length,
                first_index=number * request.n,
                vocabulary=self._vocabulary,
                device=self._model.device,
                deliver=deliver,
                at_once=self._samples_at_once(len(ids), request.n, length),
                adapter=adapter,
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
        self._admit()
        if feeds := self._plan():
            logits = self._model.forward(list(feeds.values()))
            rows = logits.split([feed.logit_rows for feed in feeds.values()])
            self._sample({job: row for job, row in zip(feeds, rows, strict=True) if len(row)})
        for job in [job for job in self._running if job.cancelled or not job.samples]:
            self._model.close(self._running.pop(job))
            with self._arrival:
                if not job.cancelled and job.next_turn():
                    self._waiting.appendleft(job)

    def _runs(self, adapter: Adapter) -> bool:
        """A job that has been cancelled may still be in the middle of a step."""
        return any(job.adapter is adapter for job in list(self._running))

    def _check_ids(self, name: str, ids: list[int]) -> None:
        size = min(self._vocabulary.size, self._model.vocab_size)
        if (stray := next((id_ for id_ in ids if not 0 <= id_ < size), None)) is not None:
            message = f"{name}: Token {stray} is not in the vocabulary, which is 0 to {size - 1}."
            raise RequestError(400, message, name)

    def _reply_length(self, request: CompletionRequest, prompt_length: int) -> int:
        if not prompt_length:
            raise RequestError(400, "prompt: It is empty. Give at least one token.", "prompt")
        room = self.context - prompt_length
        length = request.max_tokens or max(room, 1)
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

    def _admit(self) -> None:
        while True:
            with self._arrival:
                if not self._waiting or not self._fit([*self._running, self._waiting[0]]):
                    return
                job = self._waiting.popleft()
            cache = self._model.open(job.prompt, len(job.samples), job.max_tokens, job.adapter)
            cache.is_kept = job.is_kept
            self._running[job] = cache
            if job.turns == 1:
                job.reused = cache.filled

    def _fit(self, jobs: list[Job]) -> bool:
        rows = sum(len(job.samples) for job in jobs)
        memory = sum(self._model.cache_bytes(len(j.prompt), j.n, j.max_tokens) for j in jobs)
        return rows <= self._options.max_num_seqs and memory <= self._memory

    def _plan(self) -> dict[Job, Feed[Any]]:
        live = {job: cache for job, cache in self._running.items() if not job.cancelled}
        unread = {job: len(job.prompt) - cache.filled for job, cache in live.items()}
        feeds = {
            job: Feed.reply(cache, {each.number: each.tokens[-1] for each in job.samples})
            for job, cache in live.items()
            if not unread[job]
        }
        readers = [job for job in live if unread[job]]
        fit, longest = self._model.fit, max((len(job.prompt) for job in readers), default=1)
        # Replies wait for the step, so it reads less while there are any.
        budget = max(2, min(fit.step_tokens // (2 if feeds else 1), fit.step_pairs // longest))
        for job, count in zip(readers, _divide(budget, [unread[j] for j in readers]), strict=True):
            if count:
                feeds[job] = Feed.prompt(live[job], count)
        # Replies on neighbouring adapters share their products, if no prompt comes between them.
        order = sorted(feeds, key=lambda j: (unread[j] > 0, j.adapter.offset if j.adapter else -1))
        return {job: feeds[job] for job in order}

    def _sample(self, logits: dict[Job, Tensor]) -> None:
        # A prompt ends in one row of logits, from which all its samples draw.
        raw = {job: rows.expand(len(job.samples), -1) for job, rows in logits.items()}
        alike = defaultdict(list)
        for job in raw:
            alike[job.sampling].append(job)
        for sampling, jobs in alike.items():
            scores = torch.cat([job.adjust(raw[job][:, : self._vocabulary.size]) for job in jobs])
            generators = [each.generator for job in jobs for each in job.samples]
            tokens = iter(sample(scores, sampling, generators).tolist())
            for job in jobs:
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
