"""Mixed versions: the gateway of 0.1.0, and what a later release would store and send."""

import asyncio
import json
import sys
import uuid

from nats.js.errors import KeyWrongLastSequenceError

from modelyard.state.intake import Envelope
from tests.chaos.patience import StuckError, insist, soon, within
from tests.chaos.processes import lasting_port
from tests.chaos.verdict import LATER_FIELD, LATER_STAGE, Rule
from tests.releases.history import PINNED, unpack

_OLD_SETTINGS = ("HOME", "NATS_", "ADMIN_KEY", "GATEWAY_", "LEASE_", "S3_", "CONFIG", "LIGHT_")
_CONSUMER = "deployer_model_quantized_deploy"


class Versions:
    def __init__(self, stack, history, users, verdict, seconds):
        self._stack, self._history, self._users, self._verdict = stack, history, users, verdict
        self._jetstream, self._seconds = stack.state.link.jetstream, seconds
        self._staged = set()
        self.faults = {
            "old_gateway": self.old_gateway,
            "later_fields": self.later_fields,
            "later_stage": self.later_stage,
            "later_event": self.later_event,
        }

    async def old_gateway(self, rng):
        """It must chat and take votes. The manual promises that only until the first upload."""
        source = unpack(PINNED["0.1.0"]["commit"], self._stack.folder / "0.1.0") / "src"
        port, processes = lasting_port(), self._stack.processes
        # By another name than `-m modelyard`, which the fork server would take for its own.
        command = [sys.executable, "-P", source / "modelyard/__main__.py", "service", "gateway"]

        async def serve():
            url = None
            while not await self._users.vote(rng, [port]):
                if url != (url := self._stack.url):
                    variables = self._stack.variables(0, nats_url=url, gateway_port=port)
                    own = {n: v for n, v in variables.items() if _is_old_setting(n)}
                    processes.drop("old-gateway")
                    processes.keep("old-gateway", command, own | {"PYTHONPATH": str(source)})
                await asyncio.sleep(0.5)

        try:
            await within(self._seconds, serve(), lambda: "the gateway of 0.1.0 takes no vote")
            self._verdict.judge(Rule.OLD_AND_NEW, [])
        except StuckError as stuck:
            self._verdict.judge(Rule.OLD_AND_NEW, [str(stuck)])
        finally:
            processes.drop("old-gateway")
            self._users.is_upgraded.set()
        return True

    async def later_fields(self, rng):
        """The verdict looks for them in every revision from then on."""

        def add(stored):
            name = f"{LATER_FIELD}{rng.randrange(10**6)}"
            for part in (stored, stored["ledger"], stored["submission"]):
                part[name] = 1
            return True

        return (name := await self._some_live(rng)) and await self._edit(name, add)

    async def later_stage(self, rng):
        def begin(stored):
            others = [run for run in stored["stages"] if run["name"] != LATER_STAGE]
            stored["stages"] = [*others, {"name": LATER_STAGE, "state": "queued"}]
            return stored["status"] in ("pending", "deployed")

        def end(stored):
            runs = [run for run in stored["stages"] if run["name"] == LATER_STAGE]
            for run in runs:
                run |= {"state": "cancelled", "note": "The later release has ended it."}
            return runs

        if not (name := await self._some_live(rng)) or name in self._staged:
            return False
        self._staged.add(name)
        if struck := await self._edit(name, begin):
            await asyncio.sleep(rng.uniform(2, 5))
            await self._edit(name, end)
        self._staged.remove(name)
        return struck

    async def later_event(self, rng):
        """It must be neither refused nor acknowledged, until the later release takes it away."""
        state, event_id = self._stack.state, uuid.uuid4().hex
        if not (name := await self._some_live(rng)):
            return False
        fields = {"event_id": event_id, "schema_version": 2, "submission_id": name}
        subject, body = "model.quantized", json.dumps(fields).encode()
        sequence = await insist(lambda: state.events.append(subject, body, message_id=event_id))
        await asyncio.sleep(rng.uniform(2, 4))
        info = await insist(lambda: self._jetstream.consumer_info(state.events.name, _CONSUMER))
        receipt = await insist(lambda: state.intake.receipts.get(Envelope(subject, body, 0).key))
        is_taken = receipt or info.ack_floor.stream_seq >= sequence
        wrong = [f"the event {sequence} of a later release was taken: {receipt}"] * bool(is_taken)
        self._verdict.judge(Rule.OLD_AND_NEW, wrong)
        await insist(lambda: self._take_away(sequence))
        return info.delivered.stream_seq >= sequence

    async def _take_away(self, sequence):
        request = json.dumps({"seq": sequence, "no_erase": True}).encode()
        subject = f"$JS.API.STREAM.MSG.DELETE.{self._stack.state.events.name}"
        await self._stack.state.link.nats.request(subject, request, timeout=3)

    async def _some_live(self, rng):
        await self._users.is_upgraded.wait()  # 0.1.0 and a later release are never side by side
        live = await soon(lambda: [r for r in self._history.records() if r.wants_service])
        return live and rng.choice(live).submission_id

    async def _edit(self, submission_id, edit):
        async def swap():
            bucket = await self._jetstream.key_value("modelyard_records")
            while True:
                entry = await bucket.get(submission_id)
                if not edit(stored := json.loads(entry.value)):
                    return False
                try:
                    body = json.dumps(stored).encode()
                    return await bucket.update(submission_id, body, last=entry.revision)
                except KeyWrongLastSequenceError:
                    continue

        return await insist(swap)


def _is_old_setting(name):
    return name.removeprefix("MODELYARD_").startswith(_OLD_SETTINGS)
