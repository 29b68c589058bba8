"""`modelyard up`, with real processes that are really killed."""

import asyncio
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import nats
import pytest

from modelyard import Client
from tests.hub_standin import HubStandin
from tests.stack_process import Home
from tests.waiting import eventually


@pytest.fixture(scope="module")
def hub(tiny_llama):
    with HubStandin() as hub:
        hub.publish("org/tiny", tiny_llama)
        yield hub


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory, nats_program, hub):
    quick = {"lease_seconds": 4, "repair_seconds": 0.5, "max_backoff_seconds": 0.5}
    home = Home(tmp_path_factory.mktemp("stack") / "my hôme", **quick)
    home.environment["HF_ENDPOINT"] = hub.url
    yield home
    home.close()


@pytest.fixture
async def home(shared_home):
    """One stack serves all these tests. Each leaves it with nothing deployed."""
    if shared_home.up_process is None or shared_home.up_process.poll() is not None:
        await shared_home.up()
    return shared_home


async def test_a_plain_nats_client_can_do_the_main_job(home):
    connection = await nats.connect(home.endpoints["nats_url"])
    seen = []

    async def note(message):
        seen.append((message.subject, json.loads(message.data)))

    for subjects in ("submission.*", "model.*", "service.*", "stage.*"):
        await connection.subscribe(subjects, cb=note)
    await connection.publish("submission.created", b'{"model_repo": "org/tiny"}')
    deployed = await eventually(lambda: dict(seen).get("submission.deployed"))
    assert len(home.processes("services.predictor")) == len(home.artifacts()) == 1
    body = json.dumps({"submission_id": deployed["submission_id"]})
    await connection.publish("submission.teardown", body.encode())
    await eventually(lambda: dict(seen).get("submission.torndown"))
    await connection.close()
    assert [subject for subject, _ in seen] == [
        "submission.created",
        "model.quantized",
        "service.ready",
        "submission.deployed",
        "submission.teardown",
        "submission.torndown",
    ]
    assert home.processes("services.predictor") == home.artifacts() == []


async def test_the_token_is_kept_private(home):
    token = home.endpoints["nats_url"].removeprefix("nats://").partition("@")[0]
    assert stat.S_IMODE((home.path / "endpoints.json").stat().st_mode) == 0o600
    assert home.processes("nats-server")
    assert not home.processes(token)
    assert not any(token in log.read_text() for log in home.path.glob("logs/*"))


async def test_a_second_stack_in_the_same_home_is_refused(home):
    before = home.endpoints
    assert "already runs" in (await home.run("up", status=1)).stderr
    assert home.endpoints == before


async def test_the_commands_take_a_submission_through_its_life(home, tiny_llama, tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text(f"model_repo: {tiny_llama}\nmodel_name: '[bold]Mine'\nsubmission_id: mine\n")
    result = await home.run("submit", file, "--wait", "--json", "--set", "top_k=7")
    record = result.json
    assert (record["status"], record["generation_params"]["top_k"]) == ("deployed", 7)
    assert "check: done in" in result.stderr

    status, listed, logs, chat, mistyped, needless = await asyncio.gather(
        home.run("status", "mine"),
        home.run("list", "--json"),
        home.run("logs", "mine"),
        home.run("chat", "mine", "--json", stdin="One {x}\nTwo\n"),
        home.run("resubmit", "mine", "--set", "model_repo=./absent", status=2),
        home.run("redeploy", "mine", status=1),
    )
    assert record["endpoint"] in status.stdout
    assert "mine" in [row["submission_id"] for row in listed.json]
    assert "Passed the stress check" in logs.stdout
    assert "One {x}" in json.loads(chat.stdout.splitlines()[1])["model_input"]
    assert "There is no folder" in mistyped.stderr
    assert "already deployed" in needless.stderr
    assert (await home.run("deactivate", "mine", "--wait", "--json")).json["status"] == "inactive"
    assert (await home.run("teardown", "mine", "--wait", "--json")).json["status"] == "torndown"
    with home.spawn("tail", "mine", "--from-start", "--json", stdout=-1) as tail:
        subjects = [json.loads(tail.stdout.readline())["subject"] for _ in range(8)]
        tail.terminate()
    assert (subjects[0], subjects[-1]) == ("submission.created", "submission.torndown")


async def test_the_example_script_runs(home, tiny_llama):
    script = Path(__file__).parent.parent / "examples" / "submit_checkpoint.py"
    output = subprocess.check_output([sys.executable, script, tiny_llama], env=home.environment)
    assert output.splitlines()[-1] == b"torndown"


async def test_an_unknown_repo_is_named_listed_and_can_be_retried(home):
    result = await home.run("run", "org/absent", "--json", status=1)
    assert result.json["status"] == "failed"
    assert "org/absent" in result.json["error"]["message"]
    [listed] = (await home.run("list", "--failed", "--json")).json
    again = await home.run("retry", listed["submission_id"], "--wait", "--json", status=1)
    assert (again.json["generation"], again.json["error"]) == (2, result.json["error"])


async def test_killing_each_service_in_mid_job_still_gives_one_deployment(home, hub):
    def send(service, number):
        os.kill(home.endpoints["pids"][service], number)

    async with Client(home=home.path) as client:

        async def kill_in(stage, service):
            await client.wait(name, lambda r: r.stage == stage and r.run_of(stage).running_since)
            send(service, signal.SIGKILL)

        hub.bytes_per_second = 50_000
        send("checker", signal.SIGSTOP)
        name = (await client.submit("org/tiny")).submission_id
        send("manager", signal.SIGKILL)
        await eventually(home.artifacts)
        await kill_in("quantize", "quantizer")
        hub.bytes_per_second = None

        [predictor] = await eventually(lambda: home.processes("services.predictor"))
        predictor.suspend()
        await kill_in("deploy", "deployer")
        predictor.resume()

        await client.wait(name, lambda record: record.stage == "check")
        predictor.suspend()
        send("checker", signal.SIGCONT)
        await kill_in("check", "checker")
        predictor.resume()

        record = await client.wait(name)
        assert record.status == "deployed"
        assert all(run.attempts >= 2 for run in record.stages)
        assert home.processes("services.predictor") == [predictor]

        predictor.suspend()  # so that it takes the deleter a while to end it
        await client.teardown(name)
        await kill_in("teardown", "deleter")
        await client.wait(name, lambda record: record.status == "torndown")
        assert home.processes("services.predictor") == home.artifacts() == []
        subjects = []
        async for event in client.tail(name, from_start=True):
            subjects.append(event["subject"])
            if event["subject"] == "submission.torndown":
                break
        # If the deleter is away for long enough, the deployer calls it to the unused service.
        steps = [subject for subject in subjects if subject != "submission.audit"]
        assert len(steps) == len(set(steps)) == 6


async def test_the_next_stack_has_all_records_and_brings_models_back_at_their_address(home):
    async with Client(home=home.path) as client:
        name = (await client.submit("org/tiny", wait=True)).submission_id
        before = [(record.submission_id, record.status) for record in await client.list()]
    for ending in (signal.SIGINT, signal.SIGKILL):
        old, gateway = home.processes(), home.endpoints["gateway_url"]
        home.up_process.send_signal(ending)
        home.up_process.wait()
        if ending == signal.SIGINT:
            assert (home.up_process.returncode, home.processes(), home.endpoints) == (0, [], None)

        await home.up()
        assert not set(old) & set(home.processes())
        assert home.endpoints["gateway_url"] == gateway
        async with Client(home=home.path) as client:
            assert [(each.submission_id, each.status) for each in await client.list()] == before
            assert (await client.chat(name, "Are you back?")).candidates
    async with Client(home=home.path) as client:
        await client.teardown(name, wait=True)
