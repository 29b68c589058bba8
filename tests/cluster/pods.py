"""Runs the chart's pods as processes, with the commands, variables and files that it gives them.

Three things differ from a node. A volume is a folder, so its path changes. Each pod has a
loopback address in place of 0.0.0.0 and of its Service's name. And the slim image is this
environment with what that image leaves out made unimportable.
"""

import base64
import contextlib
import os
import random
import re
import sys
import tomllib
from pathlib import Path

import requests

from modelyard.services import NAMES
from tests.cluster.chart import DEPLOY, pod_of
from tests.cluster.programs import server

_PYPROJECT = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())
_MODULES = {"protobuf": "google", "py-rattler": "rattler", "nats-py": "nats", "pyyaml": "yaml"}


def module_of(package):
    return _MODULES.get(package, package.replace("-", "_"))


NOT_IN_SLIM = {module_of(each) for each in _PYPROJECT["tool"]["modelyard"]["not-in-slim-image"]}


def slim_environment(folder):
    folder.mkdir(parents=True, exist_ok=True)
    hide = f"import sys\nsys.modules.update({dict.fromkeys(NOT_IN_SLIM)})\n"
    (folder / "sitecustomize.py").write_text(hide)
    return {"PYTHONPATH": str(folder)}


class Pods(contextlib.ExitStack):
    def __init__(self, plane, namespace, objects, folder, nats_program):
        super().__init__()
        self._plane, self._namespace, self.objects, self._folder = plane, namespace, objects, folder
        self._programs = {
            "nats-server": nats_program,
            "modelyard": Path(sys.executable).with_name("modelyard"),
        }
        self._subnet = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        names = ("nats", *NAMES)
        self.addresses = {name: f"{self._subnet}.{at}" for at, name in enumerate(names, 1)}
        self.processes, self.environments = {}, {}

    def start(self, service):
        pod = pod_of(self.objects, service)
        (container,) = pod["containers"]
        root = self._folder / service
        mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}

        def local(text):
            for path in mounts.values():
                text = (
                    re.sub(rf"(?<![\w./-]){path}\b", f"{root}{path}", text)
                    if path != "/tmp"
                    else text
                )
            for host, behind in (("nats", "nats"), ("endpoints", "gateway")):
                text = text.replace(
                    f"modelyard-{host}.{self._namespace}.svc", self.addresses[behind]
                )
            return text.replace("0.0.0.0", self.addresses[service])

        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        for name, path in mounts.items():
            Path(f"{root}{path}").mkdir(parents=True)
            for file, text in self._files(volumes.get(name, {}), pod).items():
                Path(f"{root}{path}", file).write_text(local(text))
        environment = {
            "PATH": os.defpath,
            "HOME": f"{root}/data",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._plane.port),
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_HUB_OFFLINE": "1",
        } | {name: local(value) for name, value in self._variables(container).items()}
        if not container["image"].endswith("-torch"):
            environment |= slim_environment(root / "slim")
        self.environments[service] = environment
        command = [self._programs[container["command"][0]], *map(local, container["command"][1:])]
        starting = server(command, root / "log", env=environment, cwd=root)
        self.processes[service] = self.enter_context(starting)

    def get(self, service, path, port="metrics", **options):
        (container,) = pod_of(self.objects, service)["containers"]
        number = next(each["containerPort"] for each in container["ports"] if each["name"] == port)
        return requests.get(
            f"http://{self.addresses[service]}:{number}{path}", timeout=30, **options
        )

    def passes(self, service, probe):
        assert self.processes[service].poll() is None, self.log(service)
        request = pod_of(self.objects, service)["containers"][0][probe]["httpGet"]
        with contextlib.suppress(requests.ConnectionError):
            return self.get(service, request["path"], request["port"]).ok
        return False

    def log(self, service):
        return (self._folder / service / "log").read_text()

    def _variables(self, container):
        values = {}
        for variable in container["env"]:
            if "value" in variable:
                expanded = re.sub(r"\$\((\w+)\)", lambda name: values[name[1]], variable["value"])
                values[variable["name"]] = expanded
                continue
            source = variable["valueFrom"]["secretKeyRef"]
            data = self._plane.call("GET", self._namespace, f"secrets/{source['name']}")["data"]
            if source["key"] in data or not source.get("optional"):
                values[variable["name"]] = base64.b64decode(data[source["key"]]).decode()
        return values

    def _files(self, volume, pod):
        if "configMap" in volume:
            return self.objects["ConfigMap", volume["configMap"]["name"]]["data"]
        files = {}
        for source in volume.get("projected", {}).get("sources", ()):
            if "serviceAccountToken" in source:
                token = self._plane.token(self._namespace, pod["serviceAccountName"])
                files[source["serviceAccountToken"]["path"]] = token
            else:
                assert source["configMap"]["name"] == "kube-root-ca.crt"
                files[source["configMap"]["items"][0]["path"]] = self._plane.certificate.read_text()
        return files
