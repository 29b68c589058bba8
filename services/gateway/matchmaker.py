"""Has two models answer a conversation: two of one ranking group, or two that were named."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from random import SystemRandom

import structlog

from modelyard.arena.pairing import choose_pair
from modelyard.errors import ModelyardError, PermanentError, TemporaryError
from modelyard.inference.chat import Ask, ChatModel, Reply
from modelyard.inference.messages import bad_request
from modelyard.inference.models import ChatModels
from modelyard.inference.prompts import build_prompt
from modelyard.schemas.events import ServiceWanted
from modelyard.schemas.prompting import Conversation
from modelyard.schemas.record import Record
from modelyard.schemas.service import ServiceId
from modelyard.services.gateway.api.openai_messages import Messages
from modelyard.services.gateway.catalog import Catalog
from modelyard.state.records import Records
from modelyard.system.tasks import together
from modelyard.system.threads import off_loop

log = structlog.get_logger()

_TRIES = 3
_REST_SECONDS = 60
_GIVEN_UP_SECONDS = 15

Side = tuple[Record, Reply]
"""A model and its reply."""
Asked = Conversation | Messages


class Matchmaker:
    """A model that fails sits out for a while. Having few votes, it would else be picked most."""

    def __init__(self, catalog: Catalog, models: ChatModels, records: Records) -> None:
        self._catalog = catalog
        self._models = models
        self._records = records
        self._passed_over: dict[str, Record] = {}
        self._woken: dict[str, float] = {}
        self._random = SystemRandom()
        self._resting_until: dict[str, float] = {}

    async def duel(self, conversation: Asked, ranking_group: str | None) -> list[Side]:
        """Sides A and B. No error names a model."""
        contenders = self._contenders(ranking_group)
        if not contenders:
            await self._catalog.mirror.catch_up_live()
            contenders = self._contenders(ranking_group)
        if not contenders:
            raise self._too_few(ranking_group)
        refusing: set[str] = set()
        for _ in range(_TRIES):
            pair = self._pair(contenders)
            try:
                return await together(self._side(record, conversation, refusing) for record in pair)
            except ModelyardError:
                contenders = self._rested(
                    [record for record in contenders if record.submission_id not in refusing]
                )
                if len(contenders) < 2:
                    break
        if refusing:
            raise bad_request(
                "A model's chat template refuses these messages, so there is no battle. Send "
                "plain turns of the user and the assistant."
            )
        raise TemporaryError(
            "no_battle", "A model gave no reply, so there is no battle. Try again."
        )

    async def duel_of(self, conversation: Asked, submission_ids: Sequence[str]) -> list[Side]:
        """Sides A and B, in any order. Neither sits out for a failure, or anyone could bench it."""
        pair = [await self._catalog.for_chat(name) for name in submission_ids]
        self._random.shuffle(pair)

        async def side(record: Record) -> Side:
            try:
                return record, await self._reply(record, conversation)
            except PermanentError as error:
                message = f"{record.submission_id} gave no reply: {error.message}"
                raise PermanentError(error.code, message) from error

        return await together(map(side, pair))

    async def wake_one(self) -> None:
        """While there are battles, the sleepers are woken in turn, so that none is starved."""
        sleepers, self._passed_over = self._passed_over, {}
        if sleepers:
            record = min(sleepers.values(), key=self._turn)
            serving = self._catalog.serving
            self._woken = {name: then for name, then in self._woken.items() if name in serving}
            self._woken[record.submission_id] = time.monotonic()
            wanted = ServiceWanted(generation=record.generation)
            await self._records.commit(record.submission_id, wanted)

    def _turn(self, record: Record) -> tuple[float, str]:
        return self._woken.get(record.submission_id, -math.inf), record.submission_id

    def _pair(self, contenders: list[Record]) -> tuple[Record, Record]:
        """A voter waits for a sleeper only where fewer than two are awake."""
        awake = [record for record in contenders if not record.is_asleep]
        asleep = [record for record in contenders if record.is_asleep]
        self._passed_over |= {record.submission_id: record for record in asleep}
        if awake and self._catalog.waiting_for_room:
            # Battles would else keep all busy. The service that has been awake longest sits out.
            leaving = ServiceId.of(min(awake, key=self._turn))
            awake = [record for record in awake if ServiceId.of(record) != leaving]
        playing = {record.submission_id for record in awake}
        rest = [record for record in contenders if record.submission_id not in playing]
        self._random.shuffle(rest)
        rest.sort(key=lambda record: record.starting_stage is None)
        return choose_pair(awake + rest[: max(0, 2 - len(awake))], self._random)

    def _contenders(self, ranking_group: str | None) -> list[Record]:
        serving = [
            record
            for record in self._catalog.serving.values()
            if ranking_group in (None, record.ranking_group)
        ]
        return self._one_group(self._rested(serving)) or self._one_group(serving)

    def _too_few(self, ranking_group: str | None) -> PermanentError:
        group = f"the ranking group {ranking_group}" if ranking_group else "one ranking group"
        deployed = self._catalog.deployed.values()
        soon = self._one_group([r for r in deployed if ranking_group in (None, r.ranking_group)])
        cure = "One is being restored. Try again in a moment." if soon else "Submit more."
        return PermanentError(
            "too_few_models", f"A battle needs two deployed models in {group}. {cure}"
        )

    def _one_group(self, records: list[Record]) -> list[Record]:
        """A larger group is drawn more often, so that each model gets its share of battles."""
        groups: defaultdict[str, list[Record]] = defaultdict(list)
        for record in records:
            groups[record.ranking_group].append(record)
        able = [group for group in groups.values() if len(group) > 1]
        return self._random.choices(able, [len(group) for group in able])[0] if able else []

    def _rested(self, records: list[Record]) -> list[Record]:
        moment = time.monotonic()
        return [r for r in records if self._resting_until.get(r.submission_id, moment) <= moment]

    async def _side(self, record: Record, conversation: Asked, refusing: set[str]) -> Side:
        asked = time.monotonic()
        try:
            reply = await self._reply(record, conversation)
        except ModelyardError as error:
            # Messages can be written to be refused, by which anyone could bench a model.
            if error.code == "bad_request" and isinstance(conversation, Messages):
                refusing.add(record.submission_id)
            else:
                self._rest(record, error.message)
            raise
        except asyncio.CancelledError:
            if time.monotonic() - asked > _GIVEN_UP_SECONDS:
                self._rest(record, "The voter gave up waiting for it.")
            raise
        self._resting_until.pop(record.submission_id, None)
        return record, reply

    async def _reply(self, record: Record, asked: Asked) -> Reply:
        model = await self._models.acquire(record)
        if isinstance(asked, Conversation):
            reply = await model.reply(asked)
        else:
            ask = await off_loop(lambda: _ask(model, asked))
            reply = await model.best(ask, asked.conversation())
        if lapse := reply.candidates[0].lapse:
            raise PermanentError("no_answer", lapse)
        return reply

    def _rest(self, record: Record, reason: str) -> None:
        log.warning("A model sits out battles.", submission_id=record.submission_id, reason=reason)
        moment = time.monotonic()
        self._resting_until = {name: t for name, t in self._resting_until.items() if t > moment}
        self._resting_until[record.submission_id] = moment + _REST_SECONDS


def _ask(model: ChatModel, asked: Messages) -> Ask:
    """Unlike on OpenAI's routes, every parameter is the submission's: those are what is rated."""
    chat = asked.chat(model.tokenizer)
    prompt = build_prompt(chat, model.formatter, model.params, model.tokenizer)
    return model.ask(prompt, model.params, Conversation())
