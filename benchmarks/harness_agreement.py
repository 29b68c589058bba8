"""lm-evaluation-harness through the gateway, beside its own transformers back end.

    python -m venv /tmp/lm-eval && /tmp/lm-eval/bin/pip install 'lm-eval[api,hf]' torch==2.13.0
    python -m benchmarks.harness_agreement /tmp/lm-eval/bin/lm_eval

It exits with 1 if a log-likelihood differs by more than 0.001.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
from itertools import permutations
from pathlib import Path

from tests.real_model import download
from tests.stack_process import Home

MOST_DIFFERENCE = 1e-3
FACTS = {
    "What is the capital of Norway?": "Oslo, which lies at the end of a long fjord.",
    "What do bees make?": "Honey and wax.",
    "Wie heißt der längste Fluss Europas?": "Die Wolga 🌊",
    "What does `len([1, 2, 3])` return?": "3",
    "Why do boats need a lighthouse?": "Its lamp shows where the rocks are when it is dark. " * 8,
}


def write_task(folder: Path) -> None:
    rows = [
        {"question": question, "choices": [FACTS[question], FACTS[other]], "label": 0}
        for question, other in permutations(FACTS, 2)
    ]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "num_fewshot": 3,
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "facts.yaml").write_text(json.dumps(task))


def log_likelihoods(
    command: Path, folder: Path, kind: str, arguments: str, key: str
) -> list[float]:
    out = folder / kind
    offline = {"HF_DATASETS_OFFLINE": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    flags = {"model": kind, "model_args": arguments, "tasks": "facts", "include_path": folder}
    flags |= {"device": "cpu", "batch_size": 4, "output_path": out}
    subprocess.run(
        [command, "--log_samples", *(f"--{name}={value}" for name, value in flags.items())],
        env=os.environ | offline | {"OPENAI_API_KEY": key},
        check=True,
    )
    [samples] = out.rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    return [float(value) for row in rows for value, _ in row["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lm_eval", type=Path, help="the command, in a venv of its own")
    command, model = parser.parse_args().lm_eval, download()
    with tempfile.TemporaryDirectory() as scratch:
        write_task(folder := Path(scratch))
        home = Home(folder / "home", evaluations="[]")
        try:
            asyncio.run(home.up())
            sets = "--set", "submission_id=smol", "--scheme", "none"
            asyncio.run(home.run("submit", model, *sets, "--wait"))
            url, key = home.endpoints["gateway_url"], home.endpoints["admin_key"]
            served = f"model=smol,base_url={url}/v1/completions,tokenizer={model}"
            ours = log_likelihoods(command, folder, "local-completions", served, key)
        finally:
            home.close()
        theirs = log_likelihoods(command, folder, "hf", f"pretrained={model},dtype=float32", "")
    worst = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    print(
        f"{len(ours)} log-likelihoods, from {min(theirs):.1f} to {max(theirs):.1f}. "
        f"The largest difference is {worst:.2g}."
    )
    sys.exit(worst > MOST_DIFFERENCE)


if __name__ == "__main__":
    main()
