"""What people do meanwhile, and what they were told was accepted."""

import asyncio
import contextlib
import json
import uuid
from collections import Counter

import aiohttp

from modelyard.state.intake import Envelope
from tests.chaos import verdict

_MOST_ALIVE = 5
_LONGEST_LULL = 15
_RIVALS = 2
"""The newest deployed models stay, or battles and restores would hardly ever happen."""
_SUITS = {
    "deactivate": ("deployed",),
    "redeploy": ("inactive", "failed", "torndown"),
    "teardown": ("pending",),
}
_CHAT = {"chat_history": [{"sender": "user", "message": "Hello."}]}


class Users:
    def __init__(self, stack, weights, session):
        self.submitted, self.open = [], []
        self.votes_sent, self.votes_accepted = set(), set()
        self.covered, self.misled = Counter(), []
        self._stack, self._bus, self._weights, self._session = stack, stack.state, weights, session
        self._last_model, self._unseen = None, list(weights.answers)
        self._lull = asyncio.Lock()

    async def submit(self, how, records, rng):
        """All but `new` have weights that were submitted before, with other parameters.

        `apart` asks for a service of its own. `relieving` comes as a service's last user leaves.
        """
        last = [r for r in records if r.is_serving and not r.service.shared_with]
        leaving = rng.choice(last) if how == "relieving" and last else None
        if leaving:
            self._last_model = leaving.model_repo
        elif how == "new":
            everyone = list(self._weights.answers)
            self._last_model = self._unseen.pop() if self._unseen else rng.choice(everyone)
        params = {"max_input_tokens": 48, "max_output_tokens": 6, "top_k": rng.randint(20, 80)}
        fields = {"model_repo": self._last_model, "generation_params": params}
        if how == "apart":
            fields |= {"alone": True}
        name = f"submission {len(self.submitted)}"
        self.submitted.append(await self._publish("submission.created", model_name=name, **fields))
        if leaving:
            await asyncio.sleep(rng.uniform(0, 0.5))  # about the time that it takes to get there
            await self.tear_down(leaving)
            self.covered["arrivals as the last leaves"] += 1

    async def request(self, verb, records, rng):
        """About a recent submission: half the time one whose status suits the verb, else any."""
        recent = records[-6:]
        suited = [record for record in recent if record.status in _SUITS[verb]]
        if chosen := rng.choice((suited, recent)) or recent:
            about = rng.choice(chosen).submission_id
            await self._publish(f"submission.{verb}", submission_id=about)

    async def keep_voting(self, rng):
        while True:
            await self._after_any_lull()
            await self._vote(rng)
            await asyncio.sleep(rng.uniform(0, 1))

    async def keep_asking(self, records, rng):
        """Also for what has just been removed: that may be refused, but not answered wrongly."""
        while True:
            await asyncio.sleep(rng.uniform(0, 1))
            await self._after_any_lull()
            if served := [record for record in records() if record.endpoint]:
                await self.ask(rng.choice(served))

    async def let_one_sleep(self, records):
        """Nobody votes or asks until a service sleeps, so that the next faults strike its wake."""
        with contextlib.suppress(TimeoutError):
            async with self._lull, asyncio.timeout(_LONGEST_LULL):
                while not any(record.is_asleep for record in records()):
                    await asyncio.sleep(0.1)

    async def _after_any_lull(self):
        async with self._lull:
            pass

    async def ask(self, record):
        """Whether the model answers at its endpoint."""
        body = {"model": record.submission_id, "prompt": self._weights.prompt}
        body |= {"max_tokens": 1, "temperature": 0}
        if answer := await self._post(f"{record.endpoint}/v1/completions", body):
            self.covered["replies checked"] += 1
            self.misled += verdict.wrong_weights(self._weights, record, answer)
        return bool(answer)

    async def make_room(self, records):
        """Keep the number of models within what two cores can serve. False while it is not."""
        alive = [r for r in records if r.status in ("pending", "deployed")]
        staying = [record for record in alive if not record.is_being_torn_down]
        deployed = [record for record in staying if record.status == "deployed"]
        for record in deployed[:-_RIVALS][: max(0, len(staying) - _MOST_ALIVE + 1)]:
            await self.tear_down(record)
        return len(staying) < _MOST_ALIVE

    async def tear_down(self, record):
        about = {"submission_id": record.submission_id, "generation": record.generation}
        event_id = f"room-{record.submission_id}-{record.generation}"
        await self._publish("submission.teardown", event_id, **about)

    async def unanswered(self):
        for request in list(self.open):
            if await self._bus.intake.receipts.get(request.key):
                self.open.remove(request)
        return self.open

    async def _publish(self, subject, event_id=None, **fields):
        event_id = event_id or uuid.uuid4().hex
        body = json.dumps({"event_id": event_id, **fields}).encode()
        sequence = await self._bus.events.append(subject, body, message_id=event_id)
        self.open.append(Envelope(subject, body, sequence))
        return self.open[-1]

    async def _vote(self, rng):
        urls = [f"http://127.0.0.1:{port}" for port in rng.sample(self._stack.gateway_ports, 2)]
        if battle := await self._post(f"{urls[0]}/battles", _CHAT):
            battle_id = battle["battle_id"]
            self.votes_sent.add(battle_id)
            vote = {"winner": rng.choice(("model_a", "model_b", "tie"))}
            for url in urls:  # to both, as a client that is unsure would
                if await self._post(f"{url}/battles/{battle_id}/vote", vote):
                    self.votes_accepted.add(battle_id)

    async def _post(self, url, body):
        headers = {"Authorization": f"Bearer {self._stack.admin_key}"}
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.post(url, json=body, headers=headers) as response:
                return await response.json() if response.ok else None
