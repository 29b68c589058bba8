"""Health, readiness, metrics and start-up checks, of a service run as its own process."""

import contextlib
import socket
from pathlib import Path

import pytest
import requests

from modelyard.system.processes import free_port
from tests.records import deployed
from tests.stack_process import Home
from tests.waiting import eventually


@pytest.fixture
def port():
    return free_port()


def get(port, path):
    with contextlib.suppress(requests.ConnectionError):
        response = requests.get(f"http://127.0.0.1:{port}{path}", timeout=30)
        return response.status_code, response.text
    return None, ""


async def test_a_service_says_why_it_is_not_ready_and_counts_its_work(
    yard, nats_server, port, tmp_path
):
    home = tmp_path / "elsewhere"
    home.mkdir()
    (home / "artifacts").write_text("A file where the store's folder should be.")
    settings = {"nats_url": nats_server.url, "metrics_port": port, "max_backoff_seconds": 0.1}
    with Home(home, **settings).spawn("service", "deleter") as process:
        try:
            await eventually(lambda: "cannot be used" in get(port, "/readyz")[1])
            assert (get(port, "/healthz")[0], get(port, "/readyz")[0]) == (200, 503)
            assert 'modelyard_check_failing{check="store: delete"} 1.0' in get(port, "/metrics")[1]

            (home / "artifacts").unlink()
            await eventually(lambda: get(port, "/readyz")[0] == 200)
            await yard.state.records.create(deployed("a"))
            await yard.client.teardown("a", wait=True)
            await yard.drained()
            lines = get(port, "/metrics")[1].splitlines()
            for line in (
                'modelyard_stage_seconds_count{outcome="done",stage="teardown"} 1.0',
                'modelyard_events_total{outcome="done",subject="submission.teardown"} 1.0',
                'modelyard_jobs{stage="teardown"} 0.0',
                'modelyard_backlog{consumer="deleter_submission_teardown_teardown"} 0.0',
                'modelyard_check_failing{check="store: delete"} 0.0',
            ):
                assert line in lines

            nats_server.kill()
            await eventually(lambda: "not connected" in get(port, "/readyz")[1])
            assert (get(port, "/healthz")[0], get(port, "/metrics")[0]) == (200, 200)
            nats_server.start()
            await eventually(lambda: get(port, "/readyz")[0] == 200)
        finally:
            process.kill()


async def test_a_service_works_on_while_its_log_cannot_be_written(yard, nats_server, tmp_path):
    await yard.state.records.create(deployed("a"))
    home = Home(tmp_path, nats_url=nats_server.url)
    with Path("/dev/full").open("w") as full, home.spawn("service", "deleter", stderr=full) as own:
        try:
            assert (await yard.client.teardown("a", wait=True)).status == "torndown"
        finally:
            own.kill()


async def test_a_service_waits_for_the_servers_that_its_replicas_need(nats_server, port, tmp_path):
    home = Home(tmp_path, nats_url=nats_server.url, nats_replicas=3, metrics_port=port)
    log = tmp_path / "log"
    with log.open("w") as output, home.spawn("service", "deleter", stderr=output) as process:
        try:
            await eventually(lambda: "lower nats_replicas" in log.read_text())
            assert (get(port, "/healthz")[0], get(port, "/readyz")[0]) == (200, 503)
        finally:
            process.kill()


async def test_a_port_that_is_taken_is_a_sentence(tmp_path, port):
    with socket.create_server(("127.0.0.1", port)):
        result = await Home(tmp_path, metrics_port=port).run("service", "deleter", status=1)
    assert f"127.0.0.1:{port}" in result.stderr
    assert "metrics_port" in result.stderr


async def test_a_gateway_stays_ready_for_chats_while_nats_is_away(nats_server, port, tmp_path):
    gateway, key = free_port(), "an-admin-key-for-this-test"
    home = Home(
        tmp_path, nats_url=nats_server.url, metrics_port=port, gateway_port=gateway, admin_key=key
    )

    def knows_of_the_outage():
        url, headers = f"http://127.0.0.1:{gateway}/me", {"Authorization": f"Bearer {key}"}
        return "cannot reach NATS" in requests.get(url, headers=headers, timeout=60).text

    with home.spawn("service", "gateway") as process:
        try:
            await eventually(lambda: get(port, "/readyz")[0] == 200)
            nats_server.kill()
            await eventually(knows_of_the_outage)
            assert get(port, "/readyz")[0] == 200
            assert 'modelyard_ready{service_name="gateway"} 1.0' in get(port, "/metrics")[1]
        finally:
            process.kill()
