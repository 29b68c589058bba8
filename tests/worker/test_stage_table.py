"""A stage is a row and a handler."""

import pytest

from modelyard.cli.following import follow
from modelyard.errors import PermanentError
from modelyard.schemas.events import EVENTS
from modelyard.schemas.stages import STAGES, StageFinished, StageKind
from modelyard.services import NAMES
from modelyard.worker import Service, stage_routes
from tests import records
from tests.gateway.harness import Site

TOY = StageKind("say hello", "greeter", ("submission.deployed",), follows="check", evaluation="hi")


async def through_the_toy_stage(yard, monkeypatch, handler):
    monkeypatch.setitem(STAGES, "greet", TOY)
    await yard.start("greeter", Service(stage_routes("greeter", greet=(handler, 1))))
    first = await yard.state.records.create(records.pending("a"))
    for change in (records.quantized(), records.ready(), records.checked()):
        await yard.state.records.commit("a", change)
    return await follow(yard.client, first, lambda record: record.is_settled)


async def test_a_new_stage_shows_in_the_record_the_progress_and_the_console(
    yard, monkeypatch, capsys
):
    async def greet(job):
        await job.say("Hello!")
        return StageFinished(stage=job.stage)

    record = await through_the_toy_stage(yard, monkeypatch, greet)
    assert [(run.name, run.state) for run in record.stages[-2:]] == [
        ("check", "done"),
        ("greet", "done"),
    ]
    assert "greet: done in " in capsys.readouterr().err
    async with Site(yard) as site:
        shown = await site.admin.get("/models/a")
    assert (shown["stages"][-1]["label"], shown["logs"][-1]["entry"]) == ("say hello", "Hello!")


async def test_its_row_says_what_its_failure_means(yard, monkeypatch):
    async def greet(_):
        raise PermanentError("shy", "It said nothing.")

    record = await through_the_toy_stage(yard, monkeypatch, greet)
    assert (record.status, record.error.stage) == ("deployed", "greet")


def test_a_service_cannot_start_without_a_handler_for_each_of_its_rows():
    with pytest.raises(KeyError, match="profile"):
        stage_routes("checker", check=(print, 1))


@pytest.mark.parametrize("name", STAGES)
def test_every_stage_has_a_service_and_is_woken_by_the_end_of_the_one_it_follows(name):
    kind, subjects = STAGES[name], {event.subject for event in EVENTS}
    assert kind.service in NAMES
    assert {*kind.woken_by, kind.ends_with} - {None} <= subjects
    assert kind.follows is None or STAGES[kind.follows].ends_with in kind.woken_by
