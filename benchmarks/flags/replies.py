"""Gets each configuration's replies and held-out loss from the real predictor, and keeps them."""

import asyncio
import json
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from benchmarks.flags.cases import Case
from benchmarks.flags.weights import adapter_name, model_folder
from benchmarks.predictor.servers import Server, predictor
from modelyard.inference.chat import ChatModel, Reply
from modelyard.inference.prompts import build_prompt
from modelyard.inference.tokenizer import ChatTokenizer
from modelyard.schemas.prompting import Conversation, Message
from modelyard.services.checker.stress_conversations import conversation
from tests import real_model

REPLIES = 9
"""As many as the stress check has on one machine."""

TEXTS = json.loads(Path(__file__).with_name("texts.json").read_bytes())
_PIRATE = Path(__file__).parents[1] / "compare" / "pirate.txt"
_HELD_OUT = [line.split(" | ") for line in _PIRATE.read_text().splitlines()[-2 * REPLIES :]]


class Result(BaseModel):
    loss: float
    """Nats a token, on answers that no model was trained on."""
    replies: list[Reply]


@cache
def tokenizer() -> ChatTokenizer:
    return ChatTokenizer.from_folder(real_model.download())


def chat_model(case: Case, server: Server | None = None, name: str = "base") -> ChatModel:
    """The server's session knows its address."""
    session = server and server.http
    return ChatModel(session, "", name, tokenizer(), case.formatter, case.params, timeout=1800)


def result_of(case: Case, work: Path) -> Result:
    return Result.model_validate_json(_file(case, work).read_bytes())


async def collect(cases: Iterable[Case], work: Path) -> None:
    """Asks for those whose results are not in `work` yet."""

    def weights(case: Case) -> tuple[str, str]:
        return case.size, case.change

    for folder in ("replies", "adapters"):
        (work / folder).mkdir(parents=True, exist_ok=True)
    missing = sorted((case for case in cases if not _file(case, work).exists()), key=weights)
    flags = ["--served-model-name", "base", "--adapters", str(work / "adapters")]
    for (size, change), group in groupby(missing, weights):
        async with predictor(model_folder(size, change, work), *flags) as server:
            losses: dict[str, float] = {}
            for case in group:
                name = adapter_name(case.adapter, work) if case.adapter else "base"
                if name not in losses:
                    losses[name] = await _loss(server, name)
                model = chat_model(case, server, name)
                replies = await asyncio.gather(*(_reply(model, case, n) for n in range(REPLIES)))
                result = Result(loss=losses[name], replies=replies)
                _file(case, work).write_text(result.model_dump_json())


def _file(case: Case, work: Path) -> Path:
    return work / "replies" / f"{case.name.replace('/', '-')}.json"


def _asking(question: str) -> Conversation:
    return Conversation(chat_history=[Message(sender="user", message=question)])


async def _reply(model: ChatModel, case: Case, number: int) -> Reply:
    if case.prompts == "stress":
        chat = conversation(number, model.params.max_input_tokens)
    else:
        questions = TEXTS["prompts"].get(case.prompts) or [each for each, _ in _HELD_OUT]
        chat = _asking(questions[number % len(questions)])
    barred = {"logit_bias": dict.fromkeys((0, 1, 2), -100)} if case.ends == "never" else {}
    prompt = build_prompt(chat, model.formatter, model.params, model.tokenizer)
    unheeded = case.ends == "unheeded"
    ask = model.ask(prompt, model.params, chat, seed=number, ignore_eos=unheeded, more=barred)
    return await model.best(ask, chat)


async def _loss(server: Server, name: str) -> float:
    logprobs = []
    for question, answer in _HELD_OUT[-6:]:
        asked = build_prompt(_asking(question), None, Case("greedy").params, tokenizer()).token_ids
        ids = asked + tokenizer().encode(answer)
        echoed = await server.complete(ids, 1, 1, model=name, echo=True, logprobs=0)
        logprobs += echoed["choices"][0]["logprobs"]["token_logprobs"][len(asked) : len(ids)]
    return -fmean(logprobs)
