import asyncio
import json
import os
import pty
import subprocess

import pytest

from modelyard.errors import PermanentError
from tests import records
from tests.gateway.harness import deployed_record
from tests.stack_process import Home


@pytest.fixture(autouse=True)
async def _models(yard):
    for name, sweep_id in {"a": "sweep-x", "b": "sweep-x", "c": None, "sweep-own": None}.items():
        await yard.state.records.create(deployed_record(name, records.ENDPOINT, sweep_id=sweep_id))


def statuses(result):
    return {record["submission_id"]: record["status"] for record in json.loads(result.stdout)}


async def test_one_id_is_not_asked_about_and_prints_one_record(command):
    for name in ("a", "sweep-own"):
        record = json.loads((await command("deactivate", name, "--json")).stdout)
        assert (record["submission_id"], record["status"]) == (name, "inactive")


async def test_ids_a_sweep_or_all_are_removed_each_once(command, yard):
    some = await command("deactivate", "sweep-x", "a", "--yes", "--json")
    assert statuses(some) == {"a": "inactive", "b": "inactive"}
    assert "nothing to deactivate" in (await command("deactivate", "--sweep", "sweep-x")).stderr
    await yard.start("deleter")
    every = await command("teardown", "--all", "-y", "--wait", "--json")
    assert statuses(every) == dict.fromkeys(("a", "b", "c", "sweep-own"), "torndown")


async def test_one_that_is_refused_fails_the_command_and_holds_up_no_other(command, yard):
    await yard.state.records.create(records.pending("early"))
    result = await command("deactivate", "early", "c", "-y", "--json", status=1)
    assert statuses(result) == {"early": "pending", "c": "inactive"}
    assert "Could not deactivate early" in result.stderr


async def test_a_wrong_call_changes_nothing(command, yard):
    with pytest.raises(PermanentError, match=r"no submission typo.* no sweep sweep-y"):
        await command("teardown", "a", "typo", "sweep-y", "--yes")
    await command("teardown", status=2)
    await command("teardown", "a", "--all", "--yes", status=2)
    assert await yard.events("submission.teardown") == []


async def test_many_go_only_on_a_yes_from_a_terminal(command, yard, nats_server, tmp_path):
    home = Home(tmp_path, nats_url=nats_server.url)

    async def answered(answer):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        with home.spawn("teardown", "a", "b", stdin=terminal, stderr=subprocess.PIPE) as process:
            _, said = await asyncio.to_thread(process.communicate, timeout=90)
        os.close(keyboard)
        os.close(terminal)
        assert b"This would tear down 2 submissions" in said
        return process.returncode

    assert "add --yes" in (await home.run("teardown", "--all", stdin="y\n", status=2)).stderr
    assert await answered(b"\n") == 1
    assert await yard.events("submission.teardown") == []
    assert await answered(b"Y\n") == 0
    assert len(await yard.events("submission.teardown")) == 2
