"""A scriptable stand-in for vLLM's OpenAI server, with the quirks that a client must survive.

    async with VllmStandin(reply="Hello there.", latency=0.1) as server:
        ...  # server.endpoint, server.requests, server.peak_concurrency

tests/completions_behaviour.py holds it to what the real vLLM does:

- `best_of`, like any unknown field, is ignored.
- More than four stop strings, `n` > 1 when greedy, a temperature over 2, an empty prompt and
  one that fills the context are each a 400. Another model's name is a 404.
- A reply that reaches the end of the context ends there, with `length`.
- A `top_k` of 2**64 or more is a 500 with no message.
- Special tokens are left out of the text, so as stop strings they never fire.
- Log-probabilities cover the token that ended the sample, though the text does not.
- A grammar that does not compile is a 400, which in a stream is an event after a status of 200.
- `echo` with a `max_tokens` of 0 still counts one token, and `return_token_ids` empties the echo.

By vLLM's source, a failure in mid-stream is an event, after a status of 200. A text prompt
counts a token for each word, and neither sampling parameters nor a grammar change a reply.
A token gets its id when it is first seen, and an id that was never given out reads `[id]`.
"""

import asyncio
import json
import re
from dataclasses import dataclass
from itertools import cycle

from aiohttp import web
from llguidance import LLMatcher, grammar_from

_EOS = "</s>"


@dataclass(frozen=True)
class Sample:
    """What the model would go on to say, if nothing stopped it. A list gives its very tokens."""

    text: str | list[str]
    logprob: float = -1.0


@dataclass(frozen=True)
class Fault:
    """An error status, or with `drop` a closed connection; in a stream, `after` so many events."""

    status: int = 500
    message: str = "EngineCore encountered an issue"
    drop: bool = False
    after: int | None = None


class VllmStandin:
    """`reply`, `latency` and `fault` may be changed at any time.

    Each is a value, or a function of the request's number (from 0) and body that gives one.
    `reply` is a text, a Sample, or a list of those, dealt to the `n` samples in rotation.
    `latency` is the seconds before the first token, and `token_latency` those for each token.
    `special_tokens` gives the ids of the special tokens that replies hold.
    """

    def __init__(
        self,
        *,
        reply="Hello there, it is good to see you.",
        latency=0.0,
        token_latency=0.0,
        fault=None,
        name=None,
        special_tokens=None,
        max_model_len=8192,
        port=0,
    ):
        self.reply, self.latency, self.fault = reply, latency, fault
        self.token_latency = token_latency
        self.name = name  # None answers to any name
        self.special_tokens = special_tokens or {}
        self.max_model_len = max_model_len
        self.port = port
        self.healthy = True
        self.requests = []
        self._ids = {_EOS: 1} | self.special_tokens
        self.connections = set()
        self.in_flight = self.peak_concurrency = 0

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/v1/completions", self._completions)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        return self

    async def __aexit__(self, *_):
        await self.stop()

    async def stop(self):
        """Go away as a dead process does: connections are dropped, and new ones refused."""
        if self._runner.server is not None:
            await self._runner.cleanup()

    async def _health(self, _):
        return web.Response(status=200 if self.healthy else 503)

    async def _models(self, _):
        model = {"id": self.name, "object": "model", "max_model_len": self.max_model_len}
        return web.json_response({"object": "list", "data": [model] if self.name else []})

    async def _tokenize(self, request):
        body = await request.json()
        pieces = self._split(body["prompt"])
        return web.json_response(
            {
                "count": len(pieces),
                "max_model_len": self.max_model_len,
                "tokens": [self._id(piece) for piece in pieces],
                "token_strs": pieces if body.get("return_token_strs") else None,
            }
        )

    async def _detokenize(self, request):
        tokens = (await request.json())["tokens"]
        return web.json_response({"prompt": "".join(map(self._piece, tokens))})

    def _split(self, text):
        return re.findall(
            "|".join([*map(re.escape, self.special_tokens), r" ?\w+", r"[\s\S]"]), text
        )

    def _id(self, piece):
        return self._ids.setdefault(piece, 1_000_000 + len(self._ids))

    def _piece(self, id_):
        return next((piece for piece, known in self._ids.items() if known == id_), f"[{id_}]")

    async def _completions(self, request):
        body = await request.json()
        reply, latency, fault = (
            script(len(self.requests), body) if callable(script) else script
            for script in (self.reply, self.latency, self.fault)
        )
        self.requests.append(body)
        self.connections.add(request.transport)
        self.in_flight += 1
        self.peak_concurrency = max(self.peak_concurrency, self.in_flight)
        try:
            if refusal := self._refusal(body):
                return web.json_response(_error(refusal), status=refusal.status)
            if body.get("top_k", 0) >= 2**64:
                fault = Fault(message="", after=0)
            if cause := _grammar_fault(body):
                fault = Fault(400, f"Grammar error: {cause}", after=0)
            await asyncio.sleep(latency)
            if fault and (fault.after is None or not body.get("stream")):
                if fault.drop:
                    request.transport.abort()
                return web.json_response(_error(fault), status=fault.status)
            scripts = cycle(reply if isinstance(reply, list) else [reply])
            samples = [self._generate(next(scripts), body) for _ in range(body.get("n", 1))]
            if body.get("stream"):
                return await self._stream(request, body, samples, fault)
            await asyncio.sleep(self.token_latency * max(map(len, samples)))
            choices = [self._choice(index, steps, body) for index, steps in enumerate(samples)]
            return web.json_response({"choices": choices, "usage": _usage(body, samples)})
        finally:
            self.in_flight -= 1

    def _refusal(self, body):
        temperature = body.get("temperature", 1)
        if self.name not in (None, body.get("model", self.name)):
            return Fault(404, f"The model `{body.get('model')}` does not exist.")
        rules = {
            "stop may have at most 4 items.": len(_stop_strings(body)) > 4,
            "n must be 1 when using greedy sampling.": temperature == 0 and body.get("n", 1) > 1,
            f"temperature must be in [0, 2], got {temperature}.": not 0 <= temperature <= 2,
            "max_tokens must be at least 1.": body.get("max_tokens") == 0 and not body.get("echo"),
            "The prompt cannot be empty.": not body.get("prompt"),
            f"This model's maximum context length is {self.max_model_len} tokens. "
            f"Your prompt has {_prompt_tokens(body)}.": (
                _prompt_tokens(body) >= self.max_model_len
                or body.get("max_tokens", 16) > self.max_model_len
            ),
            "seed must fit 64 bits.": not -(2**63) <= body.get("seed", 0) < 2**63,
        }
        return next((Fault(400, message) for message, broken in rules.items() if broken), None)

    def _generate(self, sample, body):
        """A step for each token: (token, log-probability, new text, finish reason, stop)."""
        sample = sample if isinstance(sample, Sample) else Sample(sample)
        tokens = self._split(sample.text) if isinstance(sample.text, str) else sample.text
        source = cycle(tokens or ["."]) if body.get("ignore_eos") else [*tokens, None]
        stops = _stop_strings(body)
        held = max(map(len, stops), default=1) - 1
        most = min(body.get("max_tokens", 16) or 1, self.max_model_len - _prompt_tokens(body))
        steps, text, sent = [], "", 0
        for token in source:
            finish = "length" if len(steps) + 1 == most else None
            if token is None or self.special_tokens.get(token) in body.get("stop_token_ids", []):
                finish = "stop"
            elif token not in self.special_tokens or body.get("skip_special_tokens") is False:
                text += token
            at, stop = min(((text.index(s), s) for s in stops if s in text), default=(None, None))
            text, finish = text[:at], "stop" if stop else finish
            safe = len(text) if finish else max(sent, len(text) - held)
            steps.append(
                (_EOS if token is None else token, sample.logprob, text[sent:safe], finish, stop)
            )
            sent = safe
            if finish:
                break
        return steps

    def _choice(self, index, steps, body, is_first=True):
        pieces, logprobs, texts, finishes, stops = map(list, zip(*steps, strict=True))
        ids, prompt = [self._id(piece) for piece in pieces], body["prompt"]
        prompt = [*map(self._id, self._split(prompt))] if isinstance(prompt, str) else prompt
        scored, gives_ids = ids, body.get("return_token_ids")
        if body.get("max_tokens") == 0:
            scored, logprobs, texts = [], [], []
        if is_first and body.get("echo"):
            scored, logprobs = prompt + scored, [None, *[-2.0] * (len(prompt) - 1), *logprobs]
            texts = texts if gives_ids else [*map(self._piece, prompt), *texts]
        by_id = body.get("return_tokens_as_token_ids")
        tokens = [f"token_id:{id_}" if by_id else self._piece(id_) for id_ in scored]
        tops = [None if p is None else {t: p} for t, p in zip(tokens, logprobs, strict=True)]
        scores = {"tokens": tokens, "token_logprobs": logprobs, "top_logprobs": tops}
        return {
            "index": index,
            "text": "".join(texts),
            "logprobs": None if body.get("logprobs") is None else scores,
            "finish_reason": finishes[-1],
            "stop_reason": stops[-1],
            "token_ids": ids if gives_ids else None,
            "prompt_token_ids": prompt if gives_ids and is_first else None,
        }

    async def _stream(self, request, body, samples, fault):
        events = [
            {"choices": [self._choice(index, [steps[at]], body, not at)]}
            for at in range(max(map(len, samples)))
            for index, steps in enumerate(samples)
            if at < len(steps)
        ]
        if fault:
            events = events[: fault.after] + ([] if fault.drop else [_error(fault)])
        elif (body.get("stream_options") or {}).get("include_usage"):
            events.append({"choices": [], "usage": _usage(body, samples)})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for event in events:
            await response.write(f"data: {json.dumps(event)}\n\n".encode())
            await asyncio.sleep(self.token_latency / len(samples))
        if fault and fault.drop:
            request.transport.abort()
        else:
            await response.write(b"data: [DONE]\n\n")
        return response


def _stop_strings(body):
    stop = body.get("stop") or []
    return [stop] if isinstance(stop, str) else stop


def _prompt_tokens(body):
    prompt = body.get("prompt") or []
    return len(prompt.split() if isinstance(prompt, str) else prompt)


def _grammar_fault(body):
    wanted = body.get("structured_outputs") or {}
    kinds = [kind for kind in ("json", "regex") if kind in wanted]
    texts = {k: wanted[k] if isinstance(wanted[k], str) else json.dumps(wanted[k]) for k in kinds}
    return "".join(LLMatcher.validate_grammar(grammar_from(*each)) for each in texts.items())


def _usage(body, samples):
    prompt, completion = _prompt_tokens(body), sum(map(len, samples))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _error(fault):
    return {"error": {"message": fault.message, "type": "Error", "code": fault.status}}
