import asyncio
import json

import pytest

from modelyard.schemas.events import SubmissionCreated, parse_event
from modelyard.state.intake import Envelope
from tests.records import failure


async def accept(yard, sequence, **fields):
    body = json.dumps({"model_repo": "org/name"} | fields).encode()
    envelope = Envelope("submission.created", body, sequence)
    return await yard.state.intake.accept(
        envelope, parse_event(SubmissionCreated, body), final=True
    )


async def test_submissions_at_once_each_get_one_id_with_no_gap(yard):
    sequences = [sequence for sequence in range(1, 21) for _ in range(3)]
    receipts = await asyncio.gather(*(accept(yard, sequence) for sequence in sequences))
    given = {(sequence, r.submission_id) for sequence, r in zip(sequences, receipts, strict=True)}
    assert sorted(id_ for _, id_ in given) == sorted(f"org-name_v{n}" for n in range(1, 21))


async def test_a_crash_before_the_receipt_does_not_cost_a_second_id(yard, monkeypatch):
    async def crash(*_):
        raise SystemError

    with monkeypatch.context() as patch:
        patch.setattr(yard.state.intake.receipts, "create", crash)
        with pytest.raises(SystemError):
            await accept(yard, 1)
    assert (await accept(yard, 2)).submission_id == "org-name_v2"
    assert (await accept(yard, 1)).submission_id == "org-name_v1"
    assert len(await yard.client.list()) == 2


async def test_a_copy_of_an_event_with_an_id_is_the_same_submission(yard):
    first = await accept(yard, 1, event_id="mine")
    assert await accept(yard, 7, event_id="mine") == first


async def test_the_same_fields_under_a_used_id_are_not_silently_ignored(yard):
    await accept(yard, 1, submission_id="a")
    assert (await accept(yard, 2, submission_id="a")).submission_id == "a"
    assert "is pending" in (await accept(yard, 3, submission_id="a", event_id="new")).refusal
    await yard.state.records.commit("a", failure("quantize"))
    assert "is failed" in (await accept(yard, 4, submission_id="a")).refusal


async def test_a_picked_id_is_passed_over_and_never_overwritten(yard):
    await accept(yard, 1, submission_id="org-name_v1")
    assert (await accept(yard, 2)).submission_id == "org-name_v2"
    taken = await accept(yard, 3, submission_id="org-name_v1", model_repo="org/other")
    assert "belongs to another submission" in taken.refusal
    assert (await yard.client.status("org-name_v1")).model_repo == "org/name"
