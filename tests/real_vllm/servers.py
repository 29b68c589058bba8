"""Starts the real vLLM as a cluster's pod would."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import requests

from modelyard.schemas.service import ServiceId
from modelyard.serving import ServiceSpec
from modelyard.serving.kubernetes.template import render
from modelyard.settings import Settings
from modelyard.system.processes import free_port
from tests.completions_behaviour import CONTEXT, NAME
from tests.predictor.harness import Predictor, wait_until
from tests.records import ARTIFACT, FACTS

COMMAND = Path(__file__).resolve().parent / "bin" / "vllm"
VENV = COMMAND.parents[3] / ".venv" / "vllm"

_ON_A_CPU = ("--enforce-eager", "--kv-cache-memory-bytes", "200000000")


def pod_command(folder, port, facts=FACTS):
    """The container's command and variables, with the folder, the host and the port replaced."""
    spec = ServiceSpec(ServiceId(NAME, 1), ARTIFACT, facts, CONTEXT)
    service = render(spec, Settings(vllm_arguments=_ON_A_CPU), "tests")
    [container] = service["spec"]["predictor"]["containers"]
    here = {"/mnt/models": str(folder), str(container["ports"][0]["containerPort"]): str(port)}
    command = [here.get(word, word) for word in container["command"] + container["args"]]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    return [*command, "--host", "127.0.0.1"], variables


class Vllm(Predictor):
    @property
    def endpoint(self):
        return f"http://127.0.0.1:{self.port}"

    def complete(self, **body):
        response = requests.post(f"{self.endpoint}/v1/completions", json=body, timeout=120)
        assert response.ok, response.text
        return response.json()

    def health(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(OSError), self.open("/health") as response:
            return response.status


@contextlib.contextmanager
def start_vllm(folder, facts=FACTS, *, plain=False):
    """A vLLM that is ready to answer as NAME. A `plain` one has none of modelyard's flags."""
    port = free_port()
    command, variables = pod_command(folder, port, facts)
    if plain:
        command = ["vllm", "serve", str(folder), "--served-model-name", NAME, *_ON_A_CPU]
        command += ["--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        ) as process,
    ):
        try:
            server = Vllm(process, port, Path(log.name))
            wait_until(lambda: server.health() == 200, seconds=600)
            yield server
        finally:
            sys.stdout.write(Path(log.name).read_text()[-20_000:])  # shown if a test has failed
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with the engine's process
