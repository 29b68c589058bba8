"""The worker loop on a real server, with handlers that do just what each test needs."""

import asyncio

import pytest
from structlog.testing import capture_logs

from modelyard.errors import BlockedError, BusyError, PermanentError, TemporaryError
from modelyard.schemas.events import SubmissionCreated, SubmissionTeardown, SubmissionTorndown
from modelyard.schemas.stages import StageStarted
from modelyard.state.records import Records
from modelyard.worker import Reaction, Service, StageRoute
from tests.records import pending, quantized
from tests.waiting import eventually


def quantizer(handler, slots=1):
    return Service([StageRoute(SubmissionCreated, "quantize", handler, slots)])


def raising(*errors):
    """A handler that raises each error in turn, and then succeeds."""
    left = list(errors)

    async def handler(job):
        if left:
            raise left.pop(0)
        return quantized()

    return handler


class Gated:
    """A handler that works until it is let go."""

    def __init__(self):
        self.started, self.cancelled, self.go = [], [], asyncio.Event()

    async def __call__(self, job):
        self.started.append(job.record.submission_id)
        try:
            await self.go.wait()
        except asyncio.CancelledError:
            self.cancelled.append(job.record.submission_id)
            raise
        return quantized()


async def submit(yard, name="a"):
    await yard.publish("submission.created", {"model_repo": "org/m", "submission_id": name})


async def past_quantizing(yard, name="a"):
    return await yard.until(name, lambda record: record.stage != "quantize")


async def test_a_result_is_committed_published_once_and_acked(yard):
    await yard.start("quantizer", quantizer(raising()))
    await submit(yard)
    await submit(yard)
    await yard.drained()
    [event] = await yard.events("model.quantized")
    assert (event["submission_id"], event["generation"], event["schema_version"]) == ("a", 1, 1)
    record = await yard.client.status("a")
    assert (record.stage, record.ledger.outbox) == ("deploy", ())


async def test_a_permanent_error_fails_at_once(yard):
    await yard.start("quantizer", quantizer(raising(PermanentError("bad", "No such repo."))))
    await submit(yard)
    record = await past_quantizing(yard)
    assert record.status == "failed"
    assert dict(record.error) == {"stage": "quantize", "code": "bad", "message": "No such repo."}
    assert record.run_of("quantize").attempts == 1


@pytest.mark.parametrize("error", [TemporaryError("hub", "The Hub is down."), KeyError("bug")])
async def test_temporary_errors_and_bugs_are_retried_within_a_bound(yard, error):
    await yard.start("quantizer", quantizer(raising(*[error] * 5)), max_attempts=3)
    await submit(yard, "unlucky")
    assert "Gave up after 3 attempts" in (await past_quantizing(yard, "unlucky")).error.message
    await submit(yard, "lucky")
    record = await past_quantizing(yard, "lucky")
    assert (record.stage, record.run_of("quantize").attempts) == ("deploy", 3)


@pytest.mark.parametrize("kind", [BlockedError, BusyError])
async def test_waiting_is_said_once_and_has_no_bound(yard, kind):
    await yard.start("quantizer", quantizer(raising(*[kind("no", "Grant the right.")] * 9)))
    await submit(yard)
    record = await past_quantizing(yard)
    assert (record.stage, record.run_of("quantize").attempts) == ("deploy", 1)
    assert sum("Grant the right." in line for line in await yard.log("a")) == 1


async def test_a_bug_in_a_teardown_alerts_once_and_is_never_taken_for_success(yard):
    mended = asyncio.Event()

    async def tear_down(job):
        if not mended.is_set():
            raise TypeError("missing argument")
        return SubmissionTorndown()

    await yard.state.records.create(pending("a"))
    await yard.start("deleter", Service([StageRoute(SubmissionTeardown, "teardown", tear_down)]))
    await yard.client.teardown("a")
    record = await yard.until("a", lambda record: record.run_of("teardown").attempts > 8)
    assert record.status == "pending"
    [alert] = await yard.events("teardown.blocked")
    assert "TypeError: missing argument" in alert["reason"]
    mended.set()
    await yard.until("a", lambda record: record.status == "torndown")


async def test_bad_events_are_rejected_once_each_and_block_nothing(yard):
    await yard.start("manager")
    await yard.start("quantizer", quantizer(raising()))
    heard = await yard.state.link.nats.subscribe("submission.rejected")
    await yard.publish("submission.created", b"not json")
    await yard.publish("submission.created", {"model": "org/m", "event_id": "mine"})
    await yard.publish("submission.deactivate", {"submission_id": "nobody"})
    await submit(yard)
    await yard.drained()
    assert (await yard.client.status("a")).stage == "deploy"
    rejected = sorted(
        await yard.events("submission.rejected"), key=lambda e: e["rejected_sequence"]
    )
    assert heard.pending_msgs == 3, "a plain subscriber gets no copies either"
    unreadable, misspelt, unknown = rejected
    assert "not valid JSON" in unreadable["reason"]
    assert "model_repo is missing" in misspelt["reason"]
    assert misspelt["rejected_event_id"] == "mine"
    assert unknown["reason"] == "There is no submission nobody."


async def test_a_teardown_that_overtakes_its_admission_still_applies(yard):
    await yard.start("deleter")
    await yard.publish("submission.teardown", {"submission_id": "a"})
    await yard.state.records.create(pending("a"))
    await yard.until("a", lambda record: record.status == "torndown")


async def test_replicas_share_a_queue_and_take_only_what_they_can_start(yard):
    first, second = Gated(), Gated()
    await yard.start("quantizer", quantizer(first))
    for name in "abc":
        await submit(yard, name)
    await eventually(lambda: first.started)
    await yard.start("quantizer", quantizer(second))
    await eventually(lambda: second.started)
    second.go.set()
    await past_quantizing(yard, "c")
    assert (first.started, second.started) == (["a"], ["b", "c"])


async def test_heartbeats_keep_a_long_job_with_its_worker(yard):
    handler = Gated()
    for _ in range(2):
        await yard.start("quantizer", quantizer(handler), lease_seconds=2)
    await submit(yard)

    async def outlived_its_lease():
        lease = await yard.state.leases._table.get("stage.a.quantize")
        return lease and lease.renewals > 7

    await eventually(outlived_its_lease)
    handler.go.set()
    await yard.drained()
    info = await yard.state.link.jetstream.consumer_info(
        yard.state.events.name, "quantizer_submission_created_quantize"
    )
    assert (handler.started, info.delivered.consumer_seq) == (["a"], 1)


async def test_a_teardown_cancels_the_running_stage_before_it_is_proven(yard):
    handler = Gated()
    await yard.start("quantizer", quantizer(handler))
    await yard.start("deleter")
    await submit(yard)
    await eventually(lambda: handler.started)
    record = await yard.client.teardown("a", wait=True)
    assert (record.status, handler.cancelled) == ("torndown", ["a"])
    assert "model.quantized" not in await yard.subjects()


async def test_a_stopped_worker_hands_its_job_on_at_no_cost(yard):
    handler = Gated()
    replica = await yard.start("quantizer", quantizer(handler))
    await submit(yard)
    await eventually(lambda: handler.started)
    await replica.stop()
    assert not await yard.state.leases.is_held("stage.a.quantize")
    await yard.start("quantizer", quantizer(raising()))
    assert (await past_quantizing(yard)).run_of("quantize").attempts == 1


async def test_a_stopping_worker_finishes_a_job_that_ends_within_the_grace(yard):
    handler = Gated()
    replica = await yard.start("quantizer", quantizer(handler), stop_grace_seconds=60)
    await submit(yard)
    await eventually(lambda: handler.started)
    replica.stopping.set()
    handler.go.set()
    await replica.task
    assert (await yard.client.status("a")).stage == "deploy"


async def test_a_job_whose_workers_keep_dying_fails_with_the_reason(yard):
    await yard.start("manager")
    await submit(yard)
    await yard.until("a", bool)
    for _ in range(yard.settings.max_attempts):  # each a start that no ending follows
        await yard.state.records.commit("a", StageStarted(generation=1, stage="quantize"))
    await yard.start("quantizer", quantizer(pytest.fail))
    assert (await past_quantizing(yard)).error.code == "keeps_dying"


async def test_a_result_survives_a_restart_of_the_server(yard, nats_server):
    handler = Gated()
    await yard.start("quantizer", quantizer(handler))
    await submit(yard)
    await eventually(lambda: handler.started)
    nats_server.kill()
    handler.go.set()
    await asyncio.to_thread(nats_server.start)
    assert (await past_quantizing(yard)).stage == "deploy"
    await submit(yard, "b")
    assert (await past_quantizing(yard, "b")).stage == "deploy"


async def test_a_redelivery_publishes_what_was_committed_and_not_sent(yard, monkeypatch):
    send, crashes = Records._send, [ConnectionError]

    async def crash_once(self, record, outbox):
        if outbox and crashes:
            raise crashes.pop()
        await send(self, record, outbox)

    monkeypatch.setattr(Records, "_send", crash_once)
    handler = Gated()
    handler.go.set()
    await yard.start("quantizer", quantizer(handler))
    await submit(yard)
    await yard.drained()
    assert (crashes, handler.started) == ([], ["a"])
    assert len(await yard.events("model.quantized")) == 1


async def test_a_worker_whose_result_is_refused_asks_the_deleter_to_look(yard):
    async def overtaken(job):
        await yard.state.records.commit("a", SubmissionTeardown(sequence=9))
        return quantized()

    await yard.start("quantizer", quantizer(overtaken))
    await submit(yard)
    await yard.drained()
    assert await yard.subjects() == ["submission.created", "submission.audit"]


async def test_a_failed_stage_is_logged_as_an_error_with_its_cause(yard):
    with capture_logs() as lines:
        await yard.start("quantizer", quantizer(raising(PermanentError("bad_model", "No config."))))
        await submit(yard)
        await yard.drained()
    (line,) = (line for line in lines if line["event"].startswith("Stage "))
    assert (line["log_level"], line["code"], line["reason"]) == ("error", "bad_model", "No config.")


async def test_a_reaction_that_meets_a_passing_error_says_why_with_no_traceback(yard):
    away = raising(TemporaryError("api_away", "The API does not answer."))
    with capture_logs() as lines:
        await yard.start("quantizer", Service([Reaction(SubmissionCreated, away)]))
        await submit(yard)
        await yard.drained()
    (line,) = (line for line in lines if "will come again" in line["event"])
    assert (line["reason"], line.get("exc_info")) == ("The API does not answer.", None)
