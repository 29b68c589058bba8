"""Stands in for NVIDIA's driver: an nvidia-smi that prints the figures that a test gives it."""

import os

GB = 10**9


class FakeGpus:
    def __init__(self, folder, monkeypatch):
        self.program = folder / "bin" / "nvidia-smi"
        self.program.parent.mkdir(exist_ok=True)
        monkeypatch.setenv("PATH", f"{self.program.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr("modelyard.system.gpus.has_gpu", lambda: True)

    def have(self, *free_gb, total_gb=80, capability=9.0, name="NVIDIA H100"):
        """A GPU for each figure."""
        self.prints(
            "\n".join(
                f"{index}, GPU-{index}f, {total_gb * GB >> 20}, {free * GB >> 20}, "
                f"{capability}, {name}"
                for index, free in enumerate(free_gb)
            )
        )

    def prints(self, text, status=0):
        partial = self.program.with_suffix(".partial")
        partial.write_text(f"#!/bin/sh\nprintf '{text}'\nexit {status}\n")
        partial.chmod(0o755)
        partial.replace(self.program)
