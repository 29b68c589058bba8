"""CPU seconds and peak memory of reading each kind of input, at its usual size and ten times that.

Each is read in a process of its own, whose imports are not counted. It needs Linux.
"""

import asyncio
import csv
import json
import multiprocessing
import re
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from modelyard.client.questions import make_question
from modelyard.client.runs import read_run
from modelyard.client.submissions import make_sweep
from modelyard.client.uploading import _needed, _offer
from modelyard.documents.calibration_data import read_calibration_data
from modelyard.schemas.extent import check_extent
from modelyard.services.gateway.api.openai_shapes import ChatCompletionBody
from modelyard.services.quantizer.adapters import read_adapter
from modelyard.services.quantizer.alphas import AlphaPatterns
from modelyard.services.quantizer.sources import open_folder
from modelyard.services.scorer.comparing.rubric import Question
from tests.client.runs import save_adapter, save_state

SAID = "A line of the usual length, with a comma. " * 6


def jsonl(folder: Path, rows: int) -> Path:
    turns = [{"role": role, "content": SAID} for role in ("user", "assistant")]
    lines = (
        json.dumps({"messages": [{"role": "system", "content": str(n)}, *turns]})
        for n in range(rows)
    )
    (file := folder / "rows.jsonl").write_text("\n".join(lines))
    return file


def table(folder: Path, rows: int) -> Path:
    with (file := folder / "rows.csv").open("w") as opened:
        csv.writer(opened).writerows([("prompt", "answer"), *[(SAID, SAID)] * rows])
    return file


def run(folder: Path, checkpoints: int) -> Path:
    for step in range(1, checkpoints + 1):
        save_state(save_adapter(folder / f"checkpoint-{step}"), step, dict.fromkeys(range(200), 1))
    return folder


def adapter(folder: Path, modules: int) -> Path:
    names = [f"model.layers.{n}.mlp.up_proj" for n in range(modules)]
    factor = np.ones((2, 2), np.float32)
    tensors = {f"{name}.lora_{side}.weight": factor for name in names for side in "AB"}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "alpha_pattern": dict.fromkeys(names, 16)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def weights(folder: Path, megabytes: int) -> Path:
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(megabytes * 10**6)
    return folder


def request(_: Path, tools: int) -> str:
    fields = {f"field_{n}": {"type": "string", "description": SAID} for n in range(10)}
    functions = [{"name": f"f{n}", "parameters": {"properties": fields}} for n in range(tools)]
    offered = [{"type": "function", "function": each} for each in functions]
    return json.dumps(
        {"model": "m", "messages": [{"role": "user", "content": SAID}], "tools": offered}
    )


def to_compare(file: Path) -> None:
    make_question(file, None)


def checkpoints_of(folder: Path) -> object:
    found = read_run(folder)
    return [found.training_of(each) for each in found.checkpoints]


def alphas_of(folder: Path) -> object:
    found = asyncio.run(read_adapter(open_folder(str(folder))))
    patterns = AlphaPatterns(found.config["alpha_pattern"])
    return [patterns.of(module, 8) for module, _ in found.pairs]


def offer(folder: Path) -> None:
    asyncio.run(_offer(folder, _needed(folder, False)))


def schemas_of(text: str) -> None:
    check_extent(text, 200_000)
    body = ChatCompletionBody.model_validate_json(text)
    body.check_schemas(body.form().tools)


def sweep(members: int) -> None:
    make_sweep("org/model", {"sweep": {"top_k": list(range(members))}})


def questions(characters: int) -> None:
    rubric, asked = (SAID * 100)[:characters], [{"role": "user", "content": SAID}]
    for _ in range(200):
        Question.about(rubric, asked, SAID, SAID, 64_000)


def size(_: Path, count: int) -> int:
    return count


INPUTS = {
    "Comparison data, JSON Lines rows": (2000, jsonl, to_compare),
    "Comparison data, CSV rows": (2000, table, to_compare),
    "Calibration data, rows": (2000, jsonl, read_calibration_data),
    "A rubric in 200 questions, characters": (1000, size, questions),
    "A run's folder, checkpoints": (100, run, checkpoints_of),
    "An adapter with an alpha for each module, modules": (500, adapter, alphas_of),
    "An upload's hashes, MB": (100, weights, offer),
    "A sweep, members": (6, size, sweep),
    "A chat's tools, compiled": (12, request, schemas_of),
}


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _measured(read: Callable[[Any], object], given: object) -> tuple[float, float]:
    held, started = _megabytes("VmRSS"), _cpu_seconds()
    read(given)
    return _cpu_seconds() - started, _megabytes("VmHWM") - held


def main() -> None:
    context = multiprocessing.get_context("spawn")
    print("| Input | Usual size | CPU s | At ten times | Peak MB | At ten times |")
    for name, (usual, make, read) in INPUTS.items():
        figures = []
        for count in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder, context.Pool(1) as child:
                figures.append(child.apply(_measured, (read, make(Path(folder), count))))
        (seconds, longer), (peak, higher) = zip(*figures, strict=True)
        print(f"| {name} | {usual:,} | {seconds:.3f} | {longer:.3f} | {peak:.0f} | {higher:.0f} |")


if __name__ == "__main__":
    main()
