"""Gateways on a real bus, with keys and with deployed models that a stand-in answers for."""

import contextlib
import json
from dataclasses import dataclass

import aiohttp

from modelyard.schemas import events
from modelyard.schemas.lifecycle.edits import with_ledger
from modelyard.schemas.prompting import GenerationParams
from modelyard.schemas.service import ServiceFacts
from modelyard.state.keys import Keys
from modelyard.stores.opening import open_store
from modelyard.system.processes import free_port
from modelyard.worker import Reaction, Service
from tests import records
from tests.inference.tiny_tokenizers import tokenizer_files
from tests.vllm_standin import VllmStandin

ADMIN = "the-first-admin-key"
HELLO = {"chat_history": [{"sender": "user", "message": "Hello there"}]}

_REQUESTS = (
    events.SubmissionCreated,
    events.SubmissionRedeploy,
    events.SubmissionDeactivate,
    events.SubmissionTeardown,
    events.SubmissionPin,
    events.StageRetry,
)


@dataclass
class Answer:
    status: int
    headers: dict
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def refusal(self):
        return self.status, self.json["error"]["code"]

    @property
    def message(self):
        return self.json["error"]["message"]


class Caller:
    def __init__(self, session, url, key):
        self.url, self.key = url, key
        self._session = session

    def at(self, url):
        return Caller(self._session, url, self.key)

    def open(self, method, path, body=None, *, headers=(), **options):
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | dict(headers)
        return self._session.request(method, self.url + path, json=body, headers=headers, **options)

    async def send(self, method, path, body=None, **options):
        async with self.open(method, path, body, **options) as response:
            return Answer(response.status, response.headers, await response.text())

    async def get(self, path, **options):
        return _done(await self.send("GET", path, **options))

    async def post(self, path, body=None):
        return _done(await self.send("POST", path, body))


def _done(answer):
    assert answer.status == 200, answer.text
    return answer.json


async def server_events(response):
    """Each event that has data, as its fields."""
    fields = {}
    async for line in response.content:
        name, _, value = line.decode().rstrip("\n").partition(": ")
        if name:
            fields[name] = json.loads(value) if name == "data" and value != "[DONE]" else value
        else:
            if "data" in fields:
                yield fields
            fields = {}


def deployed_record(submission_id, endpoint, params=None, formatter=None, changes=(), **fields):
    params = GenerationParams(**{"best_of": 2, "stopping_words": []} | (params or {}))
    record = records.after(
        records.pending(submission_id, **fields),
        records.quantized(generation_params=params, formatter=formatter),
        records.ready(endpoint=endpoint),
        records.checked(endpoint=endpoint),
    )
    return with_ledger(record, outbox=()).model_copy(update=dict(changes))


def shared_record(submission_id, others=(), *, asleep=False, changes=(), **fields):
    """Deployed, on a service that the `others` use too. `changes` are fields of the record."""
    service = ServiceFacts(
        name="shared", engine="predictor", device="cpu", shared_with=others, asleep=asleep
    )
    record = deployed_record(submission_id, records.ENDPOINT, **fields)
    return record.model_copy(update={"service": service, **dict(changes)})


class Site:
    """`admin`, `alice` and `bob` (developers), `vera` (a voter) and `nobody` call one gateway."""

    def __init__(self, yard, **settings):
        self.yard = yard
        self._settings = settings
        self._resources = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self._session = await self._resources.enter_async_context(aiohttp.ClientSession())
        self.keys = await Keys.open(self.yard.state.link)
        self.url, self.replica = await self.start_gateway()
        self.admin, self.nobody = self.caller(ADMIN), self.caller(None)
        self.alice, self.bob = await self.new_key("alice"), await self.new_key("bob")
        self.vera = await self.new_key("vera", "voter")
        return self

    async def __aexit__(self, *_):
        await self._resources.aclose()

    async def start_gateway(self, **settings):
        port = free_port()
        settings = {"gateway_port": port, "admin_key": ADMIN} | self._settings | settings
        return f"http://127.0.0.1:{port}", await self.yard.start("gateway", **settings)

    async def start_intake(self):
        """A service that admits and applies requests, and builds and repairs nothing."""
        service = Service([Reaction(kind) for kind in _REQUESTS])
        return await self.yard.start("intake", service, **self._settings)

    def caller(self, key):
        return Caller(self._session, self.url, key)

    async def new_key(self, name, role="developer", **options):
        return self.caller((await self.keys.create(name, role, **options))[1])

    async def deploy(
        self, submission_id, *, reply="Good morning.", developer_uid="alice", **fields
    ):
        """A deployed model. Returns the stand-in that answers for it."""
        server = VllmStandin(reply=reply, name=submission_id)
        await self._resources.enter_async_context(server)
        async with open_store(self.yard.settings, self.yard.state.installation) as store:
            for name, data in tokenizer_files().items():
                await store.write(records.ARTIFACT.key, name, data)
        await self.yard.state.records.create(
            deployed_record(submission_id, server.endpoint, developer_uid=developer_uid, **fields)
        )
        await self.admin.get("/me")  # which has the gateway catch up
        return server
