"""Asks a model for a batch of replies, and has them judged."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

from modelyard.errors import BusyError, ModelyardError, TemporaryError
from modelyard.inference.chat import ChatModel
from modelyard.services.scorer.conversations import Deck
from modelyard.services.scorer.judges import Judge
from modelyard.services.scorer.tally import Outcome
from modelyard.system.tasks import together


async def judged_batch(
    model: ChatModel,
    judge: Judge,
    deck: Deck,
    numbers: range,
    concurrency: int,
    answered: Callable[[int], None] = lambda _: None,
) -> list[Outcome]:
    """The outcomes of these draws from the deck. Each draw's number seeds its reply."""
    slots, done = asyncio.Semaphore(concurrency), 0

    async def ask(number: int) -> Outcome:
        nonlocal done
        async with slots:
            outcome = await _reply(model, deck, number)
        done += 1
        answered(done)
        return outcome

    outcomes = await together(map(ask, numbers))
    verdicts = iter(await judge.verdicts([each.reply for each in outcomes if each.reply]))
    return [replace(each, verdict=next(verdicts)) if each.reply else each for each in outcomes]


async def _reply(model: ChatModel, deck: Deck, number: int) -> Outcome:
    kind, conversation = deck.draw(number)
    message = conversation.chat_history[-1].message
    try:
        reply = await model.reply(conversation, seed=number)
    except BusyError:
        raise  # it could not be woken yet
    except ModelyardError as error:
        # That is no verdict on a reply. It costs an attempt, as the batch may be what kills it.
        if isinstance(error, TemporaryError) and not await model.client.is_healthy():
            raise TemporaryError(
                "service_died",
                "The inference service died while it was being scored. If that goes on, lower "
                "score_concurrency, or give the service more memory.",
            ) from error
        return Outcome(kind, message, failure=error.message)
    if lapse := reply.candidates[0].lapse:
        return Outcome(kind, message, failure=lapse)
    return Outcome(kind, message, reply.text, ranking_note=reply.ranking_note)
