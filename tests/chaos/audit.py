"""Judges a run by the world: its processes, files, logs and replies, and what is stored."""

import json
import re
from collections import Counter, defaultdict

import psutil
import xxhash
from nats.js.errors import NotFoundError

from modelyard.bus.layout import LOG_STREAM
from modelyard.bus.streams import Stream
from modelyard.errors import PermanentError
from modelyard.schemas.artifact import MANIFEST_NAME
from modelyard.schemas.service import ServiceId
from modelyard.state.comparisons import Comparisons
from modelyard.state.votes import Votes
from tests.chaos import checks, forks
from tests.chaos.verdict import Rule

_TRACEBACK = re.compile(r"^Traceback .*?^(\w.*?)$", re.MULTILINE | re.DOTALL)


class Audit:
    def __init__(self, stack, world, weights, history, users, verdict):
        self._stack, self._state, self._world, self._weights = stack, stack.state, world, weights
        self._history, self._users, self._verdict = history, users, verdict

    async def on_change(self, revisions):
        record, records = revisions[-1].record, self._history.records()
        asked = self._users.asked.get(record.model_name)
        for rule, findings in checks.of_revision(revisions, asked, records, self._weights):
            self._verdict.judge(rule, findings)
        if record.status == "torndown" != revisions[-2:][0].record.status:
            self._verdict.judge(Rule.TORNDOWN, await self._survivors(revisions, records))

    async def _survivors(self, revisions, records):
        """What only it used, is older than its teardown, and exists when that is done.

        What a frozen worker makes later is an orphan instead, and the sweep's to remove.
        """
        record = revisions[-1].record
        own = [each for each in revisions if each.record.generation == record.generation]
        began = next(each for each in own if each.record.is_being_torn_down)
        others = [r for r in records if r is not record and r.status != "torndown"]
        serving = [r for r in others if r.wants_service or not r.is_settled]
        services = {record.submission_id, *record.ledger.shared_keys}
        services -= {key for r in serving for key in r.ledger.shared_keys}
        left = [("service", at) for key, at in await self._world.services() if key in services]
        theirs, stored = {d for r in others for d in r.ledger.claims}, await self._world.artifacts()
        files = [stored.get(it.key, {}) for it in _held(began.record) if it.digest not in theirs]
        left += [("artifact", each[MANIFEST_NAME]) for each in files if MANIFEST_NAME in each]
        return [
            f"{record.submission_id} is torndown, and its {what} is still there"
            for what, made in left
            if made < began.time - 1
        ]

    async def lost_tails(self, event, revision):
        """Each is the sequence and the body of the last message that was seen before an outage."""
        wrong, jetstream = [], self._state.link.jetstream
        for stream, seen in ((self._state.events, event), (self._state.records.stream, revision)):
            lost = [f"{stream.name} has lost its message {seen and seen[0]}"]
            try:
                if seen and (await jetstream.get_msg(stream.name, seen[0])).data != seen[1]:
                    self._verdict.judge(Rule.NOTHING_LOST, lost)  # its place has been given away
            except NotFoundError:
                wrong += lost  # a new leader may still be catching up
        return {Rule.NOTHING_LOST: wrong}

    async def disorder(self):
        """What is wrong with the world now. After the last fault, all of it must pass by itself."""
        await self._users.make_room()  # under a cap, one may wait for a slot
        if unfinished := await self._unfinished():
            return {Rule.NOTHING_LOST: unfinished}
        records = self._history.records()
        deployed = [record for record in records if record.status == "deployed"]
        mute = [r.submission_id for r in deployed if not await self._users.ask(r)]
        lost, surplus = await self._miscounted(records)
        return {
            Rule.NOTHING_LOST: [f"{name} is deployed and mute" for name in mute] + lost,
            Rule.TWICE_IS_ONCE: surplus,
            Rule.NO_LEAKS: await self._orphans(records, deployed),
            Rule.ONE_NAME: await self._damaged(records),
        }

    async def remains(self):
        left = [record for record in self._history.records() if record.status != "torndown"]
        for record in left:
            await self._users.tear_down(record)
        if left:
            return {Rule.NOTHING_LOST: [f"{r.submission_id} is never torn down" for r in left]}
        return await self.disorder()

    async def _unfinished(self):
        records, users = self._history.records(), self._users
        for request in list(users.open):
            if receipt := await self._state.intake.receipts.get(request.key):
                users.open.remove(request)
                if checks.TYPO in request.fields:
                    is_named = checks.TYPO in (receipt.refusal or "")
                    unnamed = [f"the field {checks.TYPO} was not refused by name"] * (not is_named)
                    self._verdict.judge(Rule.NOTHING_DROPPED, unnamed)
        accepted = {name for name, asked in users.asked.items() if asked.is_accepted}
        return [
            *(f"{request.subject} {request.body} has had no answer" for request in users.open),
            *(f"{name} is lost" for name in accepted - {r.model_name for r in records}),
            *(f"{r.submission_id} is still at {r.run_of(r.stage)}" for r in records if r.stage),
            *(f"{r.submission_id} has unsent events" for r in records if r.ledger.outbox),
            *await self._unfinished_comparisons(),
        ]

    async def _unfinished_comparisons(self):
        comparisons, wrong = await Comparisons.open(self._state), []
        losses = defaultdict(dict)
        for name, (topic, ids) in list(self._users.comparisons.items()):
            try:
                comparison = (await comparisons.entry(name)).comparison
            except PermanentError:
                wrong.append(f"the comparison {name} is lost")
                continue
            if not comparison.is_over:
                wrong.append(f"the comparison {name} is still {comparison.status}")
            self._verdict.judge(Rule.NOTHING_DROPPED, checks.rows_left_out(comparison, ids))
            for row in comparison.rows:
                if row.loss is not None and comparison.status == "done":
                    records = [each.record for each in self._history.revisions[row.submission_id]]
                    weights = self._users.asked[records[0].model_name].folder
                    # A merged LoRA is rounded with its base, and an attached one is not.
                    weights += ", attached," * any(record.attached for record in records)
                    given = losses[weights, topic]
                    given[f"{row.submission_id} in {name}"] = row.loss
        self._verdict.judge(Rule.ONE_NAME, checks.unequal_losses(losses))
        self._stack.covered["losses compared"] = sum(map(len, losses.values()))
        return wrong

    async def _miscounted(self, records):
        users = self._users
        counted = {vote.battle_id async for _, vote in (await Votes.open(self._state.link)).read()}
        lost = [f"the vote {battle} is lost" for battle in users.votes_accepted - counted]
        surplus = [f"the vote {battle} was never cast" for battle in counted - users.votes_sent]
        battles = sum(record.num_battles or 0 for record in records) + users.battles_outlived
        if battles != 2 * len(counted):
            wrong = surplus if battles > 2 * len(counted) else lost
            wrong.append(f"{len(counted)} votes have given the models {battles} battles")
        return lost, surplus

    async def _orphans(self, records, deployed):
        services = Counter(name for name, _ in await self._world.services())
        wanted = Counter({ServiceId.of(record).key for record in deployed})
        held = {artifact.key for record in records for artifact in _held(record)}
        gone = {r.submission.upload_id for r in records if r.status == "torndown"}
        shelves = {name: shelf async for name, shelf in self._state.uploads.shelves()}
        uploads = [(name, it) for shelf in shelves.values() for name, it in shelf.uploads.items()]
        held |= {file.key for name, it in uploads if name not in gone for file in it.files.values()}
        return [
            *(f"a service of {name} is an orphan" for name in services - wanted),
            *(f"a service has kept the adapter {key}" for key in self._world.adapters() - held),
            *(
                f"the artifact {key} is an orphan"
                for key in await self._world.artifacts()
                if key not in held
            ),
        ]

    async def _damaged(self, records):
        """A file that the harness has damaged may lie until it is next loaded."""
        wrong = []
        for key in {a.key for record in records if record.is_serving for a in _held(record)}:
            if not (manifest := await self._world.read(key, MANIFEST_NAME)):
                wrong.append(f"the artifact {key} has no manifest")
                continue
            for name, file in json.loads(manifest)["files"].items():
                data = await self._world.read(key, name) or b""
                if data not in self._verdict.rotten and not _has_hash(data, file["hash"]):
                    wrong.append(f"{name} of the artifact {key} is damaged")
        return wrong

    async def traces(self):
        """What has been left in logs and files so far. None of it passes by itself."""
        folder, judge = self._stack.folder, self._verdict.judge
        logs = {log.name: log.read_text(errors="replace") for log in folder.glob("logs/*.log")}
        deaths = forks.ended(folder)
        judge(
            Rule.ERRORS,
            (
                f"{name} has a traceback: {last}"
                for name, text in logs.items()
                for last in _TRACEBACK.findall(text)
                if name != "old-gateway.log"
            ),
        )
        judge(
            Rule.ERRORS,
            (
                f"the {words[-1]} ended by itself, with status {status}"
                for status, words in deaths
                if "service" in words and status > 0
            ),
        )
        judge(Rule.LOOP, (folder / "blocked").read_text().splitlines())
        judge(Rule.DATA, ["a model's own code was run"] * self._weights.mark.exists())
        if self._weights.mark.exists():
            self._weights.mark.rmdir()
        harmed = await self._world.foreign_harmed()
        judge(Rule.NO_LEAKS, (f"the foreign file {name} was touched" for name in harmed))
        listed = [words for _, words in deaths] + list(
            map(_words, self._stack.processes.everyone())
        )
        self._look_for_secrets(logs | {"the process list": str(listed)})

    async def stored_secrets(self):
        state = self._state
        for stream in (state.events, state.records.stream, Stream(state.link, LOG_STREAM)):
            bodies = [message.data.decode(errors="replace") async for message in stream.read()]
            self._look_for_secrets({stream.name: "".join(bodies)})

    def _look_for_secrets(self, places):
        told = (at for at, text in places.items() if any(it in text for it in self._stack.secrets))
        self._verdict.judge(Rule.SECRETS, (f"a secret is in {place}" for place in told))


def _held(record):
    return [record.artifact, record.weights] if record.artifact else []


def _has_hash(data, stated):
    algorithm, _, digest = stated.partition(":")
    return getattr(xxhash, algorithm)(data).hexdigest() == digest


def _words(pid):
    try:
        return psutil.Process(pid).cmdline()
    except psutil.Error:
        return []
