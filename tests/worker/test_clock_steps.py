"""The wall clock steps for the product alone, which is shown another `datetime`."""

import time
from datetime import datetime, timedelta

import pytest

from modelyard.bus.layout import open_table
from modelyard.schemas import events, stages
from modelyard.services.deployer.metering import Meter, MeterReading
from modelyard.services.manager.repair import Repair
from modelyard.system import clock
from modelyard.worker import Service, stage_routes
from tests import records


@pytest.fixture
def step(monkeypatch):
    def step(**by):
        class Stepped(datetime):
            @classmethod
            def now(cls, zone):
                return datetime.now(zone) + timedelta(**by)

        for module in (stages, clock):
            monkeypatch.setattr(module, "datetime", Stepped)

    return step


@pytest.mark.parametrize("days", [1, -1])
async def test_a_step_is_no_part_of_a_stages_time(yard, step, days):
    async def quantize(job):
        step(days=days)
        return records.quantized()

    began, routes = (
        time.monotonic(),
        stage_routes("quantizer", quantize=(quantize, 1), remake=(quantize, 1)),
    )
    await yard.start("quantizer", Service(routes))
    await yard.client.submit("org/model", submission_id="a")
    record = await yard.until("a", lambda record: record.artifact)
    assert abs(record.run_of("quantize").seconds) <= time.monotonic() - began


async def test_a_step_tears_down_nothing(yard, step):
    repair = Repair(yard.state, None, grace_seconds=3600)
    repair.note("a", records.after(records.deployed("a"), events.SubmissionDeactivate(sequence=2)))
    await repair.tear_down_the_idle()
    step(days=400)
    await repair.tear_down_the_idle()
    assert await yard.events("submission.teardown") == []


async def test_a_step_is_not_charged(yard, step):
    began = time.monotonic()
    meter = Meter(await open_table(yard.state.link, "meter", MeterReading), yard.state, None, 600)
    await meter._claim()
    step(seconds=500)
    assert 0 < await meter._claim() <= time.monotonic() - began
