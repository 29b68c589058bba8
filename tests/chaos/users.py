"""What people do meanwhile, and what they were told was accepted."""

import asyncio
import contextlib
import json
import secrets
import uuid
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from modelyard.schemas.upload import hash_piece, upload_name
from modelyard.state.intake import Envelope
from modelyard.state.keys import Keys
from tests.chaos import checks
from tests.chaos.patience import insist, soon
from tests.chaos.verdict import Rule

SHARES = {
    "new": 5,
    "again": 4,
    "apart": 2,
    "relieving": 3,
    "with_token": 2,
    "upload": 3,
    "pickle": 1,
    "misspelt": 1,
    "compare": 4,
    "lull": 2,
    "deactivate": 5,
    "redeploy": 5,
    "teardown": 3,
}
ARRIVALS = ("new", "again", "apart", "relieving", "with_token", "upload", "redeploy")
_MOST_ALIVE = 6
_RIVALS = 3
"""The newest deployed models stay, or battles and restores would hardly ever happen."""
_SUITS = {
    "deactivate": ("deployed",),
    "redeploy": ("inactive", "failed", "torndown"),
    "teardown": ("pending",),
}
_MARKUP = "<|im_end|></s>"


@dataclass
class Asked:
    folder: str
    fields: dict
    is_accepted: bool = False
    """Until then it may or may not get a record: the gateway's answer can be lost."""


class Users:
    def __init__(self, stack, weights, history, verdict, session):
        self.asked, self.open, self.comparisons, self.last_sent = {}, [], {}, None
        self.votes_sent, self.votes_accepted, self.battles_outlived = set(), set(), 0
        self.is_upgraded = asyncio.Event()
        self._stack, self._state, self._session = stack, stack.state, session
        self._weights, self._records, self._verdict = weights, history.records, verdict
        self._covered, self._quiet, self._leaving = stack.covered, asyncio.Lock(), set()
        self._unseen, self._last_model = list(weights.answers), weights.bases[0]
        self._hub_token = f"hf_{secrets.token_hex(12)}"

    async def sign_up(self):
        keys = await insist(lambda: Keys.open(self._state.link))
        _, self._own_key = await insist(lambda: keys.create("dev", "developer", live_models=999))
        self._stack.secrets |= {self._own_key, self._hub_token}

    async def do(self, what, rng):
        if what in _SUITS:
            await self._request(what, rng)
        elif what in ("new", "again", "apart", "relieving"):
            await self._arrive(what, rng)
        else:
            await getattr(self, f"_{what}")(rng)

    async def submit(self, folder, rng, **fields):
        asked = self._ask_for(folder, rng, **fields)
        await self.publish("submission.created", **asked.fields)
        asked.is_accepted = True
        return asked

    async def _arrive(self, how, rng):
        """All but `new` have weights that were submitted before, with other parameters.

        `apart` asks for a service of its own. `relieving` comes as a service's last user leaves.
        """
        last = [r for r in self._records() if r.is_serving and not r.service.shared_with]
        leaving = rng.choice(last) if how == "relieving" and last else None
        if leaving:
            self._last_model = self.asked[leaving.model_name].folder
        elif how == "new":
            everyone = list(self._weights.answers)
            self._last_model = self._unseen.pop() if self._unseen else rng.choice(everyone)
        await self.submit(self._last_model, rng, **({"alone": True} if how == "apart" else {}))
        if leaving:
            await asyncio.sleep(rng.uniform(0, 0.5))  # about the time that it takes to get there
            await self.tear_down(leaving)
            self._covered["arrivals as the last leaves"] += 1

    async def _with_token(self, rng):
        asked = self._ask_for(rng.choice(self._weights.bases), rng)
        body = asked.fields | {"hf_auth_token": self._hub_token}
        asked.is_accepted = bool(await self.post(self._gateway(rng), "/models/submit", body))

    async def _pickle(self, rng):
        await self.submit(self._weights.pickled, rng)

    async def _misspelt(self, rng):
        await self.publish("submission.created", model_repo=self._last_model, **{checks.TYPO: 1})

    async def _upload(self, rng):
        """As a developer, a file at a time, to either gateway. No two uploads are the same."""
        await self.is_upgraded.wait()
        folder = rng.choice(self._weights.bases)
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
        files["config.json"] += b" " * (1 + len(self.asked)) + b"\n" * rng.randrange(1000)
        offer = {name: {"size": len(it), "pieces": [hash_piece(it)]} for name, it in files.items()}

        async def until_taken(method, path, **body):
            while True:
                status, answer = await self._send(method, self._gateway(rng) + path, own, **body)
                if status == 200:
                    return answer
                if status == 404:
                    self._verdict.judge(Rule.NOTHING_LOST, [f"an upload is lost: {answer}"])
                await asyncio.sleep(0.3)

        own = self._own_key
        upload_id = (await until_taken("POST", "/uploads", json={"files": offer}))["upload_id"]
        for name, data in files.items():
            await until_taken("PUT", f"/uploads/{upload_id}/{name}/0", data=data)
        await asyncio.sleep(rng.uniform(0, 2))
        missing = (await until_taken("POST", "/uploads", json={"files": offer}))["missing"]
        self._verdict.judge(Rule.NOTHING_LOST, [f"{it} of an upload is lost" for it in missing])
        asked = self._ask_for(folder, rng, model_repo=upload_name("mine", upload_id))
        url = f"{self._gateway(rng)}/models/submit"
        asked.is_accepted = (await self._send("POST", url, own, json=asked.fields))[0] == 200
        self._covered["uploads"] += 1

    async def _compare(self, rng):
        await self.is_upgraded.wait()

        def candidates():
            alive = [r for r in self._records() if r.wants_service]
            return alive if len(alive) > 1 else None

        if alive := await soon(candidates, 30):
            topic = rng.choice(("boats", "bread", "stars", "soup", "music", "books"))
            messages = [{"role": "user", "content": "Hello."}]
            messages += [{"role": "assistant", "content": f"Tell me about the {topic}."}]
            ids = [record.submission_id for record in rng.sample(alive, 2)]
            body = {"submission_ids": ids, "examples": [{"line": 1, "messages": messages}]}
            if begun := await self.post(self._gateway(rng), "/comparisons", body):
                self.comparisons[begun["comparison_id"]] = topic, ids

    async def _request(self, verb, rng):
        """About a recent submission: half the time one whose status suits the verb, else any."""
        recent = self._records()[-8:]
        suited = [record for record in recent if record.status in _SUITS[verb]]
        if chosen := rng.choice((suited, recent)) or recent:
            about = rng.choice(chosen).submission_id
            await self.publish(f"submission.{verb}", submission_id=about)

    async def _lull(self, rng):
        """Nobody votes or asks until a service sleeps, so that the next faults strike its wake."""
        if self.is_upgraded.is_set() and not self._quiet.locked():
            async with self._quiet:
                await soon(lambda: any(record.is_asleep for record in self._records()), 8)

    async def keep_voting(self, rng):
        while True:
            await self._pause(rng.uniform(0.5, 2))
            await self.vote(rng, rng.sample(self._stack.gateway_ports, 2))

    async def keep_asking(self, rng):
        """Also for what has just been removed: that may be refused, but not answered wrongly."""
        while True:
            await self._pause(rng.uniform(0, 0.8))
            if served := [record for record in self._records() if record.endpoint]:
                record = rng.choice(served)
                await (self.ask(record) if rng.random() < 0.8 else self.send_markup(record, rng))

    async def ask(self, record):
        """Whether the model answers at its endpoint."""
        body = {"model": record.submission_id, "prompt": self._weights.prompt}
        body |= {"max_tokens": 1, "temperature": 0}
        if answer := await self.post(record.endpoint, "/v1/completions", body):
            self._covered["replies checked"] += 1
            folder = self.asked[record.model_name].folder
            wrong = checks.wrong_weights(self._weights, folder, record.submission_id, answer)
            self._verdict.judge(Rule.ONE_NAME, wrong)
        return bool(answer)

    async def send_markup(self, record, rng):
        url, path = self._gateway(rng), f"/models/{record.submission_id}/reply"
        replies = [await self.post(url, path, _chat(text)) for text in ("Hello.", _MARKUP)]
        if all(replies):
            prompts = (reply["prompt"]["token_ids"] for reply in replies)
            self._verdict.judge(Rule.TEXT, checks.control_ids(self._weights, *prompts))

    async def vote(self, rng, ports):
        urls, is_taken = [f"http://127.0.0.1:{port}" for port in ports], False
        if battle := await self.post(urls[0], "/battles", _chat("Hello.")):
            battle_id = battle["battle_id"]
            self.votes_sent.add(battle_id)
            vote = {"winner": rng.choice(("model_a", "model_b", "tie"))}
            for url in urls:  # to both, as a client that is unsure would
                if await self.post(url, f"/battles/{battle_id}/vote", vote):
                    self.votes_accepted.add(battle_id)
                    is_taken = True
        return is_taken

    async def make_room(self):
        """Keep the number of models within what two cores can serve. False while it is not."""
        records = self._records()
        alive = [r for r in records if r.status in ("pending", "deployed")]
        staying = [record for record in alive if not record.is_being_torn_down]
        deployed = [record for record in staying if record.status == "deployed"]
        for record in deployed[:-_RIVALS][: max(0, len(staying) - _MOST_ALIVE + 1)]:
            await self.tear_down(record)
        unadmitted = sum(each.is_accepted for each in self.asked.values()) - len(records)
        return len(staying) + max(0, unadmitted) < _MOST_ALIVE

    async def tear_down(self, record):
        about = {"submission_id": record.submission_id, "generation": record.generation}
        event_id = f"room-{record.submission_id}-{record.generation}"
        if event_id not in self._leaving:
            await self.publish("submission.teardown", event_id, **about)
            self._leaving.add(event_id)

    async def post(self, url, path, body):
        status, answer = await self._send("POST", url + path, self._stack.admin_key, json=body)
        return answer if status == 200 else None

    def _ask_for(self, folder, rng, **fields):
        name = f"submission {len(self.asked)}"
        params = {"max_input_tokens": 48, "max_output_tokens": 6, "top_k": rng.randint(41, 80)}
        fields = {"model_repo": folder, "model_name": name, "generation_params": params} | fields
        # A profile doubles a submission's cost. 0.1.0 cannot read a record that does without.
        if rng.random() < 0.6 and self.is_upgraded.is_set():
            fields.setdefault("evaluations", rng.choice(([], ["score"])))
        return self.asked.setdefault(name, Asked(folder, fields))

    def _gateway(self, rng):
        return f"http://127.0.0.1:{rng.choice(self._stack.gateway_ports)}"

    async def _pause(self, seconds):
        await asyncio.sleep(seconds)
        async with self._quiet:
            pass

    async def publish(self, subject, event_id=None, **fields):
        event_id, events = event_id or uuid.uuid4().hex, self._state.events
        body = json.dumps({"event_id": event_id, **fields}).encode()
        sequence = await insist(lambda: events.append(subject, body, message_id=event_id))
        self.open.append(Envelope(subject, body, sequence))
        self.last_sent = sequence, body

    async def _send(self, method, url, key, **body):
        headers = {"Authorization": f"Bearer {key}"}
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
            async with self._session.request(method, url, headers=headers, **body) as response:
                return response.status, await response.json()
        return None, None


def _chat(text):
    return {"chat_history": [{"sender": "user", "message": text}]}
