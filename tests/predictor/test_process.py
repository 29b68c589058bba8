import contextlib
import os
import socket

from tests.predictor.harness import start, wait_until

MAIN = "from modelyard.services.predictor.__main__ import main; main()"
BROKEN_ENGINE = f"""
from modelyard.services.predictor.engine import Engine
Engine.step = lambda self: 1 / 0
{MAIN}
"""
FULL_DISK = "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 2)\n"


def test_health_is_503_while_loading_and_sigterm_does_not_wait_for_the_load(own_llama):
    config = own_llama / "config.json"
    config.unlink()
    os.mkfifo(config)  # reading it never ends
    with start(own_llama) as predictor:
        assert wait_until(predictor.health) == 503
        assert predictor.call("/v1/completions", {"prompt": "Hi"})[0] == 503
        predictor.process.terminate()
        assert predictor.ending() == (0, "Stopped.")


def test_a_llama_is_served_without_transformers_and_stops_in_mid_reply(llama):
    without = f"import sys; sys.modules['transformers'] = None; {MAIN}"
    with start(llama, program=("-c", without)) as predictor:
        body = {"prompt": "Hi", "n": 8, "max_tokens": 8000, "ignore_eos": True, "stream": True}
        with predictor.ready().open("/v1/completions", body) as response:
            assert response.readline().startswith(b"data: ")
            predictor.process.terminate()
            assert predictor.ending() == (0, "Stopped.")


def test_a_taken_port_is_exit_status_75(llama):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with start(llama, port=port) as predictor:
            status, sentence = predictor.ending()
    assert status == 75
    assert f"127.0.0.1:{port}" in sentence


def test_a_failed_load_is_one_sentence_and_exit_status_1(own_llama):
    (own_llama / "tokenizer.json").unlink()
    with start(own_llama) as predictor:
        assert predictor.ending() == (1, f"Cannot load {own_llama}: tokenizer.json is missing.")


def test_the_process_ends_with_its_engine(llama):
    with (
        start(llama, program=("-c", BROKEN_ENGINE)) as predictor,
        contextlib.closing(predictor.ready().send({"prompt": "Hi"})),
    ):
        assert predictor.ending() == (1, "The engine stopped: ZeroDivisionError: division by zero")


def test_a_log_that_cannot_be_written_neither_stops_the_engine_nor_hides_its_end(llama):
    with start(llama, program=("-c", FULL_DISK + MAIN)) as predictor:
        assert predictor.ready().complete(prompt="Hi", max_tokens=2)["choices"]
    with (
        start(llama, program=("-c", FULL_DISK + BROKEN_ENGINE)) as predictor,
        contextlib.closing(predictor.ready().send({"prompt": "Hi"})),
    ):
        assert predictor.process.wait(120) == 1
