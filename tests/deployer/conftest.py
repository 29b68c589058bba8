import os
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def loading(tmp_path, monkeypatch):
    """Puts a small script on PATH as vLLM. While this file exists, no service is healthy."""
    program, file = tmp_path / "bin" / "vllm", tmp_path / "loading"
    program.parent.mkdir(exist_ok=True)
    source = Path(__file__).with_name("tiny_vllm.py").read_text()
    program.write_text(f"#!{sys.executable} -S\n{source}")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TEST_LOADING", str(file))
    return file
