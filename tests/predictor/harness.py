"""Drives a predictor in three ways: by its model, by its engine's steps, and as a process."""

import contextlib
import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import load_file

from modelyard.services.predictor.checkpoint import Checkpoint
from modelyard.services.predictor.engine import Engine
from modelyard.services.predictor.models.loading import load_model
from modelyard.services.predictor.options import Options
from modelyard.services.predictor.protocol import CompletionRequest, render_choice
from modelyard.services.quantizer.build import build_artifact
from modelyard.services.quantizer.plan import make_plan
from modelyard.stores.folder import FolderStore

NEEDS_A_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_A_GPU)]


async def quantize(source, scheme, store):
    plan = await make_plan(str(source), revision=None, scheme=scheme)
    await build_artifact(plan, FolderStore(store), "artifact", device="cpu", verify=False)
    return store / "artifact"


def load(folder, **options):
    return load_model(Checkpoint(folder), Options(folder, **{"device": "cpu"} | options))


def plain_model(folder):
    """Stock transformers in float32, with compressed-tensors doing any dequantizing."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if config.model_type == "gemma2":  # in transformers 5.20 its default ignores the soft cap
        config._attn_implementation = "eager"
    weights = {}
    for shard in folder.glob("*.safetensors"):
        weights |= load_file(shard)
    if quantization := vars(config).pop("quantization_config", None):
        groups = [QuantizationScheme(**group) for group in quantization["config_groups"].values()]
        for module in [n.removesuffix("weight_scale") for n in weights if "weight_scale" in n]:
            packed = f"{module}weight_packed" in weights
            scheme = next(g for g in groups if (g.format == "pack-quantized") == packed)
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            names = compressor.compression_param_names(scheme)
            stored = {name: weights.pop(module + name) for name in names}
            stored["weight_scale"] = stored["weight_scale"].float()
            weights[f"{module}weight"] = compressor.decompress(stored, scheme)["weight"]
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32, use_kernels=False
    )
    return model.requires_grad_(False)


def plain_greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    settings = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, len(prompt) :].tolist()


def some_tokens(count, seed=0):
    return torch.randint(4, 512, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


class Stepper:
    """An engine that only moves when the test says so."""

    def __init__(self, folder, **options):
        vocabulary = Checkpoint(folder).vocabulary()
        self.model = load(folder, **options)
        self.engine = Engine(self.model, vocabulary, Options(folder, **options), 1)

    def submit(self, prompt, adapter=None, **fields):
        defaults = {"stream": True, "ignore_eos": True, "return_token_ids": True}
        request = CompletionRequest.model_validate(defaults | fields | {"prompt": prompt})
        deltas = []
        jobs = self.engine.prepare(request, deltas.extend, adapter)
        self.engine.submit(jobs)
        return Call(request, jobs, deltas)

    def finish(self):
        while self.engine.running or self.engine.waiting:
            self.engine.step()

    def complete(self, prompt, **fields):
        call = self.submit(prompt, **fields)
        self.finish()
        return call


@dataclass
class Call:
    request: CompletionRequest
    jobs: list
    deltas: list

    @property
    def choices(self):
        return [
            render_choice([delta for delta in self.deltas if delta.index == index], self.request)
            for index in range(self.request.n)
        ]

    @property
    def tokens(self):
        return [choice["token_ids"] for choice in self.choices]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


@dataclass
class Predictor:
    process: subprocess.Popen
    port: int
    log: Path

    def open(self, path, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            return opener.open(f"http://127.0.0.1:{self.port}{path}", data, timeout=120)
        except urllib.error.HTTPError as refusal:
            return refusal

    def send(self, body):
        """Post a completion, and return the connection without reading from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.request("POST", "/v1/completions", json.dumps(body))
        return connection

    def call(self, path, body=None):
        with self.open(path, body) as response:
            return response.status, json.load(response)

    def complete(self, **body):
        status, reply = self.call("/v1/completions", body)
        assert status == 200, reply
        return reply

    def health(self):
        """The status of /health, or None while the port is closed."""
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(OSError):
            return self.call("/health")[0]

    def ready(self):
        wait_until(lambda: self.health() == 200)
        return self

    def ending(self):
        return self.process.wait(120), self.log.read_text().splitlines()[-1]


@contextlib.contextmanager
def start(folder, *flags, port=None, program=("-m", "modelyard.services.predictor")):
    if port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
    command = [sys.executable, *program, folder, "--served-model-name", "tiny", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, *flags], stderr=log) as process,
    ):
        try:
            yield Predictor(process, port, Path(log.name))
        finally:
            process.kill()
