import pytest

from modelyard.errors import PermanentError
from modelyard.schemas.events import SubmissionDeactivate
from tests.records import after, deployed, pending, quantized
from tests.waiting import eventually


async def test_a_queued_submission_has_a_record_with_no_quantizer_running(yard):
    await yard.start("manager")
    record = await yard.client.submit("org/name")
    assert (record.submission_id, record.status) == ("org-name_v1", "pending")
    assert (record.max_input_tokens, record.max_output_tokens, record.best_of) == (256, 32, 2)


async def test_a_committed_event_that_nobody_published_is_sent(yard):
    await yard.state.records.create(after(pending("a"), quantized()))
    await yard.start("manager")
    await yard.until("a", lambda record: not record.ledger.outbox)
    assert await yard.subjects() == ["model.quantized"]


async def test_a_deployed_model_with_no_service_is_sent_to_be_restored_once(yard):
    await yard.state.records.create(deployed("a"))
    await yard.start("manager")
    record = await yard.until("a", lambda record: record.endpoint is None)
    assert (record.status, record.is_due("restore", 1)) == ("deployed", True)
    assert len(await eventually(lambda: yard.events("service.lost"))) == 1


async def test_an_inactive_model_is_torn_down_after_its_grace(yard):
    await yard.state.records.create(after(deployed("a"), SubmissionDeactivate(sequence=2)))
    await yard.state.records.create(pending("b"))
    await yard.start_all("manager", "deleter", teardown_grace_seconds=0)
    record = await yard.until("a", lambda record: record.status == "torndown")
    assert "after being inactive" in record.status_reason
    assert [event["submission_id"] for event in await yard.events("submission.teardown")] == ["a"]


async def test_an_evaluation_that_the_installation_leaves_out_is_not_run_on_request(yard):
    await yard.state.records.create(deployed("a"))
    await yard.start("manager", evaluations=("score",))
    with pytest.raises(PermanentError, match=r"runs no profile.*`evaluations`"):
        await yard.client.retry("a", "profile")
    record = await yard.client.retry("a", "score")
    assert (record.run_of("deploy_profiler"), record.run_of("score").is_open) == (None, True)
