"""Which server the process back end starts. vLLM and the GPU are stand-ins here."""

import pytest

from modelyard import ModelyardError
from modelyard.serving import ServiceId, ServiceSpec, engines
from tests.records import ARTIFACT, FACTS

SPEC = ServiceSpec(ServiceId("a_v1", 1), ARTIFACT, FACTS, 288)


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    program = tmp_path / "vllm"
    program.touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    return program


def command(monkeypatch, tmp_path, engine, gpu):
    monkeypatch.setattr(engines, "first_gpu", lambda: gpu)
    return " ".join(engines.local_command(SPEC, tmp_path, 8123, engine))


def test_vllm_beside_a_gpu_is_started_with_only_the_memory_it_needs(vllm, monkeypatch, tmp_path):
    assert command(monkeypatch, tmp_path, "auto", ("H100", 80 * 2**30)) == (
        f"{vllm} serve {tmp_path} --served-model-name a_v1 --max-model-len 288 --host 127.0.0.1 "
        "--port 8123 --generation-config vllm --gpu-memory-utilization 0.025"
    )


@pytest.mark.parametrize(("engine", "gpu"), [("auto", None), ("predictor", ("H100", 2**36))])
def test_otherwise_the_predictor_is_started(vllm, monkeypatch, tmp_path, engine, gpu):
    assert "-m modelyard.services.predictor" in command(monkeypatch, tmp_path, engine, gpu)


def test_asking_for_a_vllm_that_is_absent_says_so(vllm, monkeypatch, tmp_path):
    vllm.unlink()
    with pytest.raises(ModelyardError, match="Install vLLM"):
        command(monkeypatch, tmp_path, "vllm", None)
