"""Which server the process back end starts, and what is made of its last words."""

from pathlib import Path

import pytest

from modelyard import ModelyardError, Settings
from modelyard.schemas.service import ServiceId
from modelyard.serving import ServiceSpec, engines
from modelyard.serving.placement import place
from tests.records import NEMO

SPEC = ServiceSpec(ServiceId("a_v1", 1), NEMO["artifact"], NEMO["model"], 288)


@pytest.fixture
def vllm(monkeypatch):
    """The list's one entry is the program, and a test may remove it."""
    installed = ["/opt/vllm"]
    monkeypatch.setattr(engines, "find_vllm", lambda: next(iter(installed), None))
    return installed


def command(**given):
    settings = Settings(**given)
    placement = place(SPEC, *engines.find_devices(settings))
    return " ".join(engines.local_command(SPEC, "/m", 8123, placement, settings, Path("/a")))


def test_vllm_beside_a_gpu_is_started_with_only_the_memory_it_needs(vllm, gpus):
    gpus.have(80)
    assert command(engine="auto") == (
        "/opt/vllm serve /m --served-model-name a_v1 --max-model-len 288 --host 127.0.0.1 "
        "--port 8123 --generation-config vllm "
        '--structured-outputs-config {"backend":"guidance","disable_any_whitespace":true} '
        "--kv-cache-memory-bytes 5368709120 "
        "--max-num-seqs 256 --gpu-memory-utilization 0.238"
    )


@pytest.mark.parametrize(
    ("settings", "free_gb", "ending"),
    [
        ({"engine": "auto"}, (), "--device cpu"),
        ({"engine": "auto", "serving_device": "cpu"}, (80,), "--device cpu"),
        ({"engine": "predictor"}, (80,), "--device cuda --memory-bytes 32016192768"),
        ({"engine": "predictor"}, (35,), "--device cuda --memory-bytes 21116192768"),
        ({"engine": "predictor"}, (17,), "--device cuda --memory-bytes 16130213888"),
    ],
)
def test_otherwise_the_predictor_is_started_in_what_fits(vllm, gpus, settings, free_gb, ending):
    gpus.have(*free_gb)
    assert "-m modelyard.services.predictor" in command(**settings)
    assert command(**settings).endswith(ending)


def test_asking_for_a_vllm_or_a_gpu_that_is_absent_says_so(vllm, monkeypatch):
    vllm.clear()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ModelyardError, match=r"Install vLLM with `pip install '\.\[vllm\]'`"):
        command(engine="vllm")
    with pytest.raises(ModelyardError, match="serving_device is cuda, but"):
        command(serving_device="cuda")


def test_a_gpu_without_vllm_is_told_how_to_get_it(vllm, gpus):
    gpus.have(80)
    settings = Settings(engine="auto")
    where = "on cuda:0 (NVIDIA H100, 80 GB)."
    assert engines.describe_engine(settings) == f"Models are served by vLLM {where}"
    vllm.clear()
    assert f"the predictor {where}" in engines.describe_engine(settings)
    assert "pip install '.[vllm]'" in engines.describe_engine(settings)


ENGINE = "\x1b[0;36m(EngineCore pid=9)\x1b[0m ERROR 12-26 10:00:00 [core.py:1] "
API = "(APIServer pid=8) "


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (
            [
                f"{ENGINE}Traceback (most recent call last):",
                f'{ENGINE}    raise ValueError("OtherError: no")',
                f"{ENGINE}ValueError: Failed to find a kernel. Reasons:",
                f"{API}INFO 12-26 10:00:00 [api.py:1] Waiting.",
                f"{ENGINE}",
                f"{ENGINE} Cutlass raised TypeError: too old",
                f"{API}Traceback (most recent call last):",
                f"{API}RuntimeError: Engine core initialization failed. See root cause above.",
            ],
            "ValueError: Failed to find a kernel. Reasons: Cutlass raised TypeError: too old",
        ),
        (
            [
                "KeyError: 'x'",
                "",
                "During handling of the above exception, another exception occurred:",
                "pydantic.ValidationError: 1 validation error for ModelConfig",
                "  Value error, too long",
                "/lib/tracker.py:254: UserWarning: a semaphore leaked",
            ],
            "pydantic.ValidationError: 1 validation error for ModelConfig Value error, too long",
        ),
        ([f"{ENGINE}    assert a == b", f"{ENGINE}AssertionError"], "AssertionError"),
        (
            ["WARNING 12-26 10:00:00 [a.py:1] ImportError: harmless", "vllm: error: no such flag"],
            "vllm: error: no such flag",
        ),
        ([], ""),
    ],
)
def test_the_cause_is_the_whole_message_of_the_error_that_ended_the_server(lines, cause):
    assert engines.root_cause("\n".join(lines)) == cause


def test_int8_on_blackwell_is_given_its_cure():
    failure = engines.load_failure("RuntimeError: Int8 not supported on SM100.")
    assert failure.message.endswith("Resubmit with the scheme fp8.")
