"""`quantize_jobs` bounds a replica, whichever events bring its work."""

import asyncio

from modelyard.schemas import events
from modelyard.schemas.stages import StageFinished
from modelyard.services.quantizer.service import Quantizer
from modelyard.worker.stages import StageRunner
from tests import records
from tests.waiting import eventually


async def test_a_woken_stage_and_a_remake_wait_for_the_job_that_runs(yard, monkeypatch):
    arrived, running, counts, go, run = set(), set(), [], asyncio.Event(), StageRunner.run

    async def noted(runner, route, record, deliveries):
        arrived.add(record.submission_id)
        return await run(runner, route, record, deliveries)

    async def work(_, job):
        running.add(job)
        counts.append(len(running))
        await go.wait()
        running.remove(job)
        return records.quantized() if job.stage == "quantize" else StageFinished(stage="remake")

    monkeypatch.setattr(StageRunner, "run", noted)
    monkeypatch.setattr(Quantizer, "quantize", work)
    monkeypatch.setattr(Quantizer, "remake", work)
    await yard.start("quantizer")
    await yard.client.submit("org/model", submission_id="new")
    stored = yard.state.records
    await stored.create(records.pending("woken"))
    await stored.publish(
        events.StageDue(submission_id="woken", generation=1, stage="quantize", event_id="due")
    )
    await stored.create(records.deployed("damaged"))
    await stored.commit("damaged", events.ModelDamaged(generation=1, reason="A file is short."))
    await eventually(lambda: len(arrived) == 3 and running)
    go.set()
    await eventually(lambda: len(counts) == 3)
    assert counts == [1, 1, 1]
