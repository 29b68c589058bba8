"""Runs the containers of a model's pod as processes, with what the template gives.

Volumes are folders, and ports are free ones on loopback. The predictor can stand in for vLLM.
"""

import contextlib
import os
import signal
import sys
from itertools import pairwise

from modelyard.system.processes import free_port
from tests.cluster.pods import slim_environment
from tests.cluster.programs import server

CONTAINER, LOADER = "kserve-container", "adapter-loader"
_OF_THE_PREDICTOR = ("--served-model-name", "--max-model-len", "--port", "--max-lora-rank")
_NO_OTHER_KEYS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


class ModelPod(contextlib.ExitStack):
    """`secret` gives the value of a `secretKeyRef`."""

    def __init__(
        self, predictor, model, folder, port, secret=None, *, host="127.0.0.1", real_vllm=False
    ):
        super().__init__()
        first, then = predictor.get("initContainers", []), predictor["containers"]
        self._containers = {each["name"]: each for each in (*first, *then)}
        self._steps = [*([each] for each in first), then]
        self._folder, self._secret, self._real_vllm = folder, secret, real_vllm
        self.adapters = folder / "adapters"
        self.adapters.mkdir(parents=True)
        served = str(then[0]["ports"][0]["containerPort"])
        self._here = {"/mnt/models": model, "/mnt/adapters": self.adapters, served: port}
        self._here |= {"8079": free_port(), "/tmp": folder}
        self._host = self._here["0.0.0.0"] = host
        self.processes = {}
        self.advance()

    def advance(self):
        """Start the next containers, once those before them have ended well."""
        if self._steps and all(each.poll() is not None for each in self.processes.values()):
            for name, process in self.processes.items():
                assert process.returncode == 0, self.log(name).read_text()
            for container in self._steps.pop(0):
                self.start(container["name"])

    def log(self, name):
        return self._folder / f"{name}.log"

    def start(self, name):
        container = self._containers[name]
        variables = {
            each["name"]: self._local(each["value"])
            if "value" in each
            else self._secret(each["valueFrom"]["secretKeyRef"])
            for each in container["env"]
        }
        command = [*container["command"], *map(self._local, container["args"])]
        listens = name == LOADER or "ports" in container
        host = ["--host", self._host] if listens else []
        if "--host" in command:
            host = ["--host", command[command.index("--host") + 1]]
        if command[0] == "python":
            command[0] = sys.executable
            if not container["image"].endswith("-torch"):
                variables |= slim_environment(self._folder / "slim")
        elif not self._real_vllm:
            command = _as_predictor(command, variables)
        inherited = {
            n: v for n, v in os.environ.items() if not n.startswith(("AWS_", "MODELYARD_"))
        }
        options = {"env": inherited | _NO_OTHER_KEYS | variables, "start_new_session": True}
        starting = server([*command, *host], self.log(name), **options)
        self.processes[name] = self.enter_context(starting)
        self.callback(self._kill, self.processes[name])

    def restart(self, name):
        self._kill(self.processes[name])
        self.start(name)

    def _local(self, word):
        return str(self._here.get(word, word))

    def _kill(self, process):
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)  # with vLLM's engine
            process.wait()


def _as_predictor(command, variables):
    vllm, serve, model, *flags = command
    assert (vllm, serve) == ("vllm", "serve")
    kept = [word for pair in pairwise(flags) if pair[0] in _OF_THE_PREDICTOR for word in pair]
    if "--enable-lora" in command:
        kept += ["--adapters", variables["VLLM_LORA_RESOLVER_CACHE_DIR"]]
    return [sys.executable, "-m", "modelyard.services.predictor", model, *kept]
