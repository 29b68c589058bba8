import subprocess

from modelyard.cli import following
from modelyard.schemas.service import ServiceFacts
from modelyard.state.journal import Progress
from tests.records import after, pending, quantized, ready
from tests.stack_process import Home


def test_progress_that_stands_still_is_said_once(monkeypatch, capsys):
    monkeypatch.setattr(following, "_SECONDS_BETWEEN_LINES", 0)
    board = following._PlainBoard(pending())
    for done in (1, 1, 2, 2):
        board.report(Progress(stage="score", done=done, total=9, unit="replies"))
    assert capsys.readouterr().err == "score: 1 of 9 replies\nscore: 2 of 9 replies\n"


def test_the_progress_says_which_engine_and_device_serve(capsys):
    service = ServiceFacts(name="a", engine="vllm", device="cuda:0")
    served = after(pending(), quantized(), ready().model_copy(update={"service": service}))
    following._PlainBoard(pending()).update(served)
    assert capsys.readouterr().err.endswith(", vLLM on cuda:0\n")


async def test_tail_says_that_an_id_is_unknown_and_waits_for_it(yard, nats_server, tmp_path):
    home = Home(tmp_path, nats_url=nats_server.url)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with home.spawn("tail", "later", "--from-start", **pipes) as tail:
        try:
            assert "There is no submission later." in tail.stderr.readline()
            await yard.publish("submission.teardown", {"submission_id": "later"})
            assert tail.stdout.readline().split()[:2] == ["submission.teardown", "later"]
        finally:
            tail.terminate()
