"""What people do meanwhile, and what they were told was accepted."""

import asyncio
import contextlib
import json
import uuid

import aiohttp

from modelyard.state.intake import Envelope

_MOST_ALIVE = 5
_RIVALS = 2
"""The newest deployed models stay, or battles and restores would hardly ever happen."""
_SUITS = {
    "deactivate": ("deployed",),
    "redeploy": ("inactive", "failed", "torndown"),
    "teardown": ("pending",),
}
_CHAT = {"chat_history": [{"sender": "user", "message": "Hello."}]}


class Users:
    def __init__(self, stack, models, session):
        self.submitted, self.open = [], []
        self.votes_sent, self.votes_accepted = set(), set()
        self._stack, self._bus, self._models, self._session = stack, stack.state, models, session
        self._last_model = models[0]

    async def submit(self, how, rng):
        """A resubmission has the last submission's weights, with other parameters."""
        if how == "new":
            self._last_model = rng.choice(self._models)
        params = {"max_input_tokens": 48, "max_output_tokens": 6, "top_k": rng.randint(20, 80)}
        fields = {"model_repo": str(self._last_model), "generation_params": params}
        name = f"submission {len(self.submitted)}"
        self.submitted.append(await self._publish("submission.created", model_name=name, **fields))

    async def request(self, verb, records, rng):
        """About a recent submission: half the time one whose status suits the verb, else any."""
        recent = records[-6:]
        suited = [record for record in recent if record.status in _SUITS[verb]]
        if chosen := rng.choice((suited, recent)) or recent:
            about = rng.choice(chosen).submission_id
            await self._publish(f"submission.{verb}", submission_id=about)

    async def keep_voting(self, rng):
        while True:
            await self._vote(rng)
            await asyncio.sleep(rng.uniform(0, 1))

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
        ports = rng.sample(self._stack.gateway_ports, 2)
        if battle := await self._post(ports[0], "/battles", _CHAT):
            battle_id = battle["battle_id"]
            self.votes_sent.add(battle_id)
            vote = {"winner": rng.choice(("model_a", "model_b", "tie"))}
            for port in ports:  # to both, as a client that is unsure would
                if await self._post(port, f"/battles/{battle_id}/vote", vote):
                    self.votes_accepted.add(battle_id)

    async def _post(self, port, path, body):
        headers = {"Authorization": f"Bearer {self._stack.admin_key}"}
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            url = f"http://127.0.0.1:{port}{path}"
            async with self._session.post(url, json=body, headers=headers) as response:
                return await response.json() if response.ok else None
