"""The benchmark of a real-sized model, run small."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from benchmarks.real_size.checkpoint import Size, make_tokenizer
from benchmarks.real_size.memory import MemoryWatch
from benchmarks.real_size.report import GIB, BenchmarkError, check_record, judge_targets
from modelyard.schemas.lifecycle.edits import with_fields
from modelyard.schemas.profile import Profile
from modelyard.schemas.service import ServiceFacts
from tests.fake_gpus import GB, FakeGpus
from tests.records import deployed


@pytest.fixture
def run_small(nats_program, tmp_path):
    def run(**variables):
        variables |= {
            "TMPDIR": str(tmp_path),
            "HF_HOME": str(tmp_path / "empty"),
            "CUDA_VISIBLE_DEVICES": "",
            "MODELYARD_NATS_SERVER": str(nats_program),
        }
        arguments = "--layers=2", "--width=128", "--timeout=270"
        result = subprocess.run(
            [sys.executable, "-m", "benchmarks.real_size", *arguments],
            cwd=Path(__file__).parents[1],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert not list(tmp_path.glob("modelyard-real-size-*"))
        commands = (each.info["cmdline"] or [] for each in psutil.process_iter(["cmdline"]))
        assert not [command for command in commands if str(tmp_path) in " ".join(command)]
        return result

    return run


def test_a_small_model_goes_through_every_stage_and_is_timed_beside_transformers(run_small):
    result = run_small()
    assert result.returncode == 0, result.stdout + result.stderr
    table = result.stdout.split("\n\n")[1]
    rows = {line[:16].strip(): line[16:].split() for line in table.splitlines()}
    working = "quantize", "deploy", "check", "profile", "score", "--weights stored", "transformers"
    for seconds, device, host, gpu, *_ in (rows[name] for name in working):
        assert (float(seconds) > 0, device, float(host) > 0, gpu) == (True, "cpu", True, "-")
    assert "teardown" in rows
    assert result.stdout.count("requests/s at 8") == 3
    assert "The targets hold only for the full size on a GPU" in result.stdout


def test_a_stage_that_fails_ends_the_run_with_its_cause(run_small):
    result = run_small(MODELYARD_MAX_MODEL_BYTES="1MB")
    assert result.returncode == 1
    assert "The stage quantize failed" in result.stderr
    assert "The end of the submission's log" in result.stdout


@pytest.mark.parametrize(
    ("serving", "profiling", "fault"),
    [("cpu", "cuda:0", "served on cpu"), ("cuda:0", "cpu", "profiled on cpu")],
)
def test_the_cpu_is_a_failure_only_on_a_machine_with_a_gpu(serving, profiling, fault):
    def record(serving, profiling):
        service = ServiceFacts(name="m", engine="predictor", device=serving)
        profile = Profile(latencies=[], device=profiling)
        return with_fields(deployed(), service=service, profile=profile)

    check_record(record(serving, profiling), has_gpu=False)
    check_record(record("cuda:0", "cuda:1"), has_gpu=True)
    with pytest.raises(BenchmarkError, match=fault):
        check_record(record(serving, profiling), has_gpu=True)


async def test_a_stages_gpu_memory_is_its_own_peak_above_the_start(tmp_path, monkeypatch):
    gpus = FakeGpus(tmp_path, monkeypatch)
    gpus.have(75)
    watch, peaks = MemoryWatch(), []
    for free_in_turn in ((30, 70), (55, 75)):
        began = time.time()
        for free in free_in_turn:
            gpus.have(free)
            peak = await watch.peak(began)
        peaks.append(peak.gpu / GB)
    assert peaks == pytest.approx([45, 20], abs=0.01)


@pytest.mark.parametrize(
    ("figures", "verdicts"),
    [((21.6 * GIB, 1.4, 400), "Met MISSED Met"), ((23 * GIB, 1.56, 500), "MISSED Met MISSED")],
)
def test_each_target_is_met_or_missed_on_its_own(figures, verdicts):
    lines = judge_targets(*figures).splitlines()
    assert [line.partition(":")[0] for line in lines] == verdicts.split()


def test_the_full_size_has_mistral_nemos_parameters_and_vocabulary():
    assert Size().parameters == 12_247_782_400
    tokenizer, text = make_tokenizer(), "Hello, wörld!\n"
    assert tokenizer.get_vocab_size() == Size().config()["vocab_size"] == 131_072
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
