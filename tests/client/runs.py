"""Folders as a trainer leaves them, with weights that only a client would take for a model."""

import json

import numpy as np
from safetensors.numpy import save_file


def save_adapter(folder, base="org/base", seed=None):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {"a": np.random.default_rng(seed).random(64)}
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    return folder


def save_whole(folder, shards=2):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    names = {f"w{n}": f"model-{n}-of-{shards}.safetensors" for n in range(1, shards + 1)}
    for tensor, name in names.items():
        save_file({tensor: np.random.default_rng().random(64)}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    return folder


def save_state(folder, step, losses=(), **more):
    history = [{"step": at, "loss": 9.0} for at in dict(losses)]
    history += [{"step": at, "eval_loss": loss} for at, loss in dict(losses).items()]
    state = {"global_step": step, "max_steps": 10_000, "log_history": history} | more
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def save_checkpoint(run, step, **state):
    folder = save_adapter(run / f"checkpoint-{step}")
    return save_state(folder, step, {step: 1 / step}, **state)


def save_run(run, *steps):
    for step in steps:
        save_checkpoint(run, step)
    return run


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-1])
