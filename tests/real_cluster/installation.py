"""An operator at a shell outside the cluster, with the manual's namespace and release."""

import contextlib
import json
import os
import secrets
import shlex
import signal
import subprocess
import time

import boto3
import requests
import yaml

from modelyard.services import NAMES
from modelyard.serving.kubernetes.pod import merged
from tests.real_cluster import manual, node
from tests.real_cluster.namespaces import on_node
from tests.releases.history import ROOT

NAMESPACE = "modelyard"
MODELS = "app.kubernetes.io/managed-by=modelyard"
HELLO = {"chat_history": [{"sender": "user", "message": "Hello!"}]}
SHORT = {"max_input_tokens": 64, "max_output_tokens": 8, "best_of": 1, "stopping_words": []}
NO_METADATA = {"name": "AWS_EC2_METADATA_DISABLED", "value": "true"}
_SMALL = {"resources": {"requests": {"cpu": "50m", "memory": "64Mi"}}}


def until(condition, seconds=300):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.25)
    return value


class Installation(contextlib.ExitStack):
    def __init__(self, folder, hub):
        super().__init__()
        self.plane, self.url, self.key = node.control_plane(), None, None
        self._folder, self._hub = folder, hub
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": folder,
            "KUBECONFIG": node.KUBECONFIG,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        keys = {"aws_access_key_id": node.secret(), "aws_secret_access_key": node.secret()}
        (folder / "s3.env").write_text("".join(f"{k.upper()}={v}\n" for k, v in keys.items()))
        self._s3 = boto3.resource("s3", "us-east-1", endpoint_url=node.S3, **keys)
        self.lose_namespace()  # of a run that was interrupted
        self.callback(self._empty_buckets)
        self.callback(self.lose_namespace)

    def sh(self, script):
        """What the script prints. Whatever it leaves in the background ends with the test."""
        print(f"{time.strftime('%X')} $ {script.strip()}")
        out, errors = self._folder / "stdout", self._folder / "stderr"
        with out.open("w") as stdout, errors.open("w") as stderr:
            shell = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", script],
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.callback(_end_group, shell.pid)
        assert shell.wait() == 0, f"{script}\n{out.read_text()}{errors.read_text()}"
        return out.read_text()

    def cli(self, *arguments):
        return json.loads(self.sh(shlex.join(["modelyard", *map(str, arguments), "--json"])))

    def kubectl(self, arguments):
        return self.sh(f"kubectl -n {NAMESPACE} {arguments}")

    def http(self, path, body=None, key=None):
        headers = {"Authorization": f"Bearer {key or self.key}"}
        method = "GET" if body is None else "POST"
        answer = requests.request(method, self.url + path, json=body, headers=headers, timeout=300)
        assert answer.ok, f"{answer.status_code} {answer.text}"
        return answer

    def use_checkout(self, source):
        (self._folder / "deploy").unlink(missing_ok=True)
        (self._folder / "deploy").symlink_to(source / "deploy")

    def prepare(self, values=None, source=ROOT):
        """The manual's Secrets, and its values with what a node of two cores and no GPU needs."""
        self.use_checkout(source)
        self.make_secrets(source)
        here = {
            "s3": {"endpoint": node.S3},
            "defaults": {"env": [{"name": "HF_ENDPOINT", "value": self._hub.url}, NO_METADATA]},
            "services": dict.fromkeys(NAMES, _SMALL),
            "settings": {
                "gpus_per_replica": 0,
                "container_overrides": _SMALL,
                "light_defaults": True,
                "stress_gate_seconds": 60,
                "evaluations": [],
            },
        }
        if source == ROOT:
            here["settings"]["predictor_overrides"] = {
                "initContainers": [{"name": "downloader", "env": [NO_METADATA]}],
                "containers": [{"name": "adapter-loader", "env": [NO_METADATA]}],
            }
        (text,) = manual.blocks("cluster.md", "Install", "yaml", source)
        self.values = yaml.safe_load(text)
        self.change(merged(here, values or {}))

    def change(self, values):
        self.values = merged(self.values, values)
        (self._folder / "values.yaml").write_text(yaml.safe_dump(self.values))

    def make_secrets(self, source=ROOT):
        self.sh(*manual.blocks("cluster.md", "Make the Secrets", source=source))
        if source == ROOT:
            self.sh(f"kubectl label ns {NAMESPACE} pod-security.kubernetes.io/enforce=restricted")
        self._offer_a_volume()

    def install(self, values=None):
        self.prepare(values)
        self.sh(*manual.blocks("cluster.md", "3. Install"))
        self.connect()

    def upgrade(self, values):
        """It returns once the old pods are gone, since until then they may take work."""
        self.change(values)
        self.sh(*manual.blocks("cluster.md", "Upgrade"))
        until(
            lambda: not any("deletionTimestamp" in pod["metadata"] for pod in self.service_pods())
        )

    def connect(self):
        """By the Service's address, as an Ingress would: a port-forward ends with its pod."""
        gateway = self.plane.call("GET", NAMESPACE, "services/modelyard-gateway")
        self.url = f"http://{gateway['spec']['clusterIP']}:8080"
        self.key = self.kubectl("get secret modelyard -o jsonpath='{.data.admin-key}' | base64 -d")
        self._environment |= {"MODELYARD_URL": self.url, "MODELYARD_KEY": self.key}

    def submit(self, model, name, *flags):
        fields = SHORT | {"submission_id": name}
        return self.cli("submit", model, *flags, *(f"--set={k}={v}" for k, v in fields.items()))

    def deploy(self, model, name, *flags):
        record = self.submit(model, name, "--wait", *flags)
        assert record["status"] == "deployed", record["error"]
        return record

    def record(self, name):
        return self.http(f"/models/{name}").json()

    def greedy(self, name):
        """A text that follows from the model's weights alone."""
        request = {"model": name, "prompt": "Once upon a", "max_tokens": 8, "temperature": 0}
        return self.http("/v1/completions", request).json()["choices"][0]["text"]

    def things(self, plural, selector):
        return self.plane.call("GET", NAMESPACE, plural, labelSelector=selector)["items"]

    def model_pods(self):
        return self.things("pods", MODELS)

    def service_pods(self):
        return self.things("pods", f"app.kubernetes.io/component in ({','.join(NAMES)})")

    def stored(self):
        """Every object in S3, and every upload that was begun and not ended."""
        return sorted(
            each.key
            for bucket in self._s3.buckets.all()
            for each in (*bucket.objects.all(), *bucket.multipart_uploads.all())
        )

    def inventory(self):
        """All that the namespace holds, of any kind but events."""
        kinds = set(self.sh("kubectl api-resources --namespaced --verbs=list -o name").split())
        kinds -= {"events", "events.events.k8s.io"}
        return set(self.kubectl(f"get {','.join(sorted(kinds))} -o name").split())

    def lose_namespace(self):
        """With no grace for its pods."""

        def is_gone():
            answer = self.plane.send("DELETE", None, f"namespaces/{NAMESPACE}")
            self.plane.send("DELETE", NAMESPACE, "pods", gracePeriodSeconds=1)
            return answer.status_code == 404

        until(is_gone)

    def _offer_a_volume(self):
        """In place of a StorageClass."""
        name = f"volume-{secrets.token_hex(4)}"
        subprocess.run(on_node("mkdir", f"/var/tmp/{name}"), check=True)
        anywhere = {"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]}
        spec = {
            "capacity": {"storage": "10Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": f"/var/tmp/{name}"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
        }
        kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
        self.plane.apply(kind | {"metadata": {"name": name}, "spec": spec})

    def _empty_buckets(self):
        for bucket in self._s3.buckets.all():
            for each in bucket.objects.all():
                each.delete()
            bucket.delete()


def names(things):
    return {thing["metadata"]["name"] for thing in things}


def is_ready(pod):
    conditions = pod["status"].get("conditions", ())
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def _end_group(group):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
