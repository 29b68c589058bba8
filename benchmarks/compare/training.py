"""Real LoRA runs on SmolLM2, as transformers' Trainer saves them, and their held-out data.

`python -m benchmarks.compare.training` writes the README's runs/pirate and heldout.jsonl.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from tests.real_model import MODEL

Messages = list[dict[str, str]]

_TRAINED = 24
_IGNORED = -100


def conversations() -> tuple[list[Messages], list[Messages]]:
    """24 to train on and 50 that are held out, of which every fifth has two turns."""
    lines = Path(__file__).with_name("pirate.txt").read_text().splitlines()[1:]
    turns = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in (line.split(" | ") for line in lines)
    ]
    held = turns[_TRAINED:]
    return turns[:_TRAINED], [held[n - 1] * (n % 5 == 4) + turn for n, turn in enumerate(held)]


def write_held_out(path: Path) -> None:
    path.write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations()[1]))


def labelled(tokenizer: Any, messages: Messages) -> dict[str, list[int]]:
    """Labels on each of the assistant's turns, up to and with the token that ends it."""

    def ids(some: Messages, **options: bool) -> list[int]:
        return tokenizer.apply_chat_template(some, **options)["input_ids"]

    whole = ids(messages)
    labels = [_IGNORED] * len(whole)
    for at, said in enumerate(messages):
        if said["role"] == "assistant":
            start = len(ids(messages[:at], add_generation_prompt=True))
            end = whole.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), start) + 1
            labels[start:end] = whole[start:end]
    return {"input_ids": whole, "labels": labels}


def train(
    folder: Path,
    *,
    learning_rate: float = 1e-3,
    steps: int = 48,
    save_steps: int = 6,
    seed: int = 0,
    model: str = MODEL,
) -> None:
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    trained, held_out = ([labelled(tokenizer, each) for each in part] for part in conversations())
    arguments = TrainingArguments(
        str(folder),
        learning_rate=learning_rate,
        lr_scheduler_type="constant",
        max_steps=steps,
        per_device_train_batch_size=4,
        save_steps=save_steps,
        save_only_model=True,
        eval_strategy="steps",
        eval_steps=save_steps,
        seed=seed,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    Trainer(
        get_peft_model(base, lora),
        arguments,
        DataCollatorForSeq2Seq(tokenizer),
        train_dataset=trained,
        eval_dataset=held_out[:8],
        processing_class=tokenizer,
    ).train()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default=MODEL)
    parser.add_argument("--steps", type=int, default=48)
    given = parser.parse_args()
    write_held_out(Path("heldout.jsonl"))
    train(Path("runs/pirate"), steps=given.steps, model=given.base)
