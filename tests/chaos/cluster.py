"""The world of a cluster: a real API server and S3 server, and the stand-in for KServe."""

import asyncio
import contextlib
import threading
from collections import Counter, defaultdict
from datetime import datetime
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError, ClientError

from tests.chaos.gate import Gate
from tests.chaos.one_machine import FOREIGN
from tests.cluster.control_plane import running_control_plane
from tests.cluster.kserve_standin import KServeStandin
from tests.stores.s3_server import ROOT_KEYS, running_s3

_NAMESPACE = "chaos"
_ACCOUNT = "models"
_IMAGE = "modelyard:chaos"
_FOREIGN_KEYS = (f"modelyard/{FOREIGN}/{'0' * 32}-0/model.safetensors", "notes.txt")


class _Restarting(KServeStandin):
    """Starts a dead container again at its old address, as a kubelet would."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._restarts = Counter()

    def run_until(self, stopping):
        while not stopping.wait(0.3):
            # An object that vanishes in mid-step is seen to be gone at the next one.
            with contextlib.suppress(AssertionError, KeyError, OSError, BotoCoreError, ClientError):
                self._restart_the_dead()
                self._reconcile()
        for pod in self.running.values():
            pod.close()

    def _restart_the_dead(self):
        for pod_name, pod in self.running.items():
            for name, process in list(pod.processes.items()):
                if (status := process.poll()) is None:
                    continue
                if name == self.downloader:
                    self._tell_of_download(pod_name, status, pod.log(name))
                if status or name != self.downloader:
                    pod.restart(name)

    def _tell_of_download(self, pod, status, log):
        if pod not in self._ready:
            self._restarts[pod] += bool(status)
            ended = {"terminated": {"exitCode": status, "message": log.read_text()[-500:]}}
            told = {"name": self.downloader, "image": _IMAGE, "imageID": "", "ready": not status}
            told |= {"state": ended, "restartCount": self._restarts[pod]}
            patch = {"status": {"initContainerStatuses": [told]}}
            self._plane.merge(self._namespace, f"pods/{pod}/status", patch)


class Cluster(contextlib.AsyncExitStack):
    is_one_machine = False

    def __init__(self, processes, disk):
        super().__init__()
        self._folder, self.home = processes.folder, processes.folder / "home"
        self.disks, self.secrets = [], [ROOT_KEYS["AWS_SECRET_ACCESS_KEY"]]

    async def __aenter__(self):
        folders = {name: self._folder / name for name in ("plane", "s3", "pods", "home")}
        for folder in folders.values():
            folder.mkdir()
        self._plane = self.enter_context(running_control_plane(folders["plane"]))
        self._s3 = self.enter_context(running_s3(folders["s3"]))
        api = await self.enter_async_context(Gate(self._plane.port))
        s3 = await self.enter_async_context(Gate(urlsplit(self._s3.url).port))
        self.faults = {
            "api_down": api.down,
            "api_slow": api.slow,
            "s3_down": s3.down,
            "s3_slow": s3.slow,
        }
        self.settings = self._s3.settings() | {
            "serving": "kserve",
            "kube_namespace": _NAMESPACE,
            "kubeconfig": self._kubeconfig(api.port),
            "service_account": _ACCOUNT,
            "s3_endpoint": f"http://127.0.0.1:{s3.port}",
            "slim_image": _IMAGE,
            "pod_s3_secret": "keys",
            "metrics_port": 0,
            "log_format": "text",
        }
        self._bucket = self.settings["s3_bucket"]
        self._s3.client.create_bucket(Bucket=self._bucket)
        for key in _FOREIGN_KEYS:
            self._s3.client.put_object(Bucket=self._bucket, Key=key, Body=key.encode())
        self._controller = _Restarting(self._plane, _NAMESPACE, folders["pods"], self._s3)
        stopping = threading.Event()
        thread = threading.Thread(target=self._controller.run_until, args=[stopping])
        thread.start()
        self.callback(thread.join)
        self.callback(stopping.set)
        return self

    async def services(self):
        """One for each InferenceService, and for each pod that has outlived its own."""
        found = {}
        for kind in ("pods", "inferenceservices"):
            for name, thing in (
                await asyncio.to_thread(self._plane.items, _NAMESPACE, kind)
            ).items():
                metadata = thing["metadata"]
                found[metadata["labels"].get("serving.kserve.io/inferenceservice", name)] = (
                    metadata["annotations"]["modelyard/submission-id"],
                    datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
                )
        return list(found.values())

    def adapters(self):
        pods = list(self._controller.running.values())
        return {folder.name for pod in pods for folder in pod.adapters.glob("[!.]*")}

    async def artifacts(self):
        found = defaultdict(dict)
        for entry in await self._objects():
            if entry["Key"] not in _FOREIGN_KEYS:
                _, _, key, name = entry["Key"].split("/", 3)
                found[key][name] = entry["LastModified"].timestamp()
        return dict(found)

    async def read(self, key, name):
        for path in await self._paths(key, name):
            with contextlib.suppress(ClientError):
                return self._s3.client.get_object(Bucket=self._bucket, Key=path)["Body"].read()
        return None

    async def rot(self, key, name, data):
        for path in await self._paths(key, name):
            return self._s3.client.put_object(Bucket=self._bucket, Key=path, Body=data)
        return False

    async def foreign_harmed(self):
        return set(_FOREIGN_KEYS) - {entry["Key"] for entry in await self._objects()}

    async def _paths(self, key, name):
        return [it["Key"] for it in await self._objects() if it["Key"].endswith(f"/{key}/{name}")]

    async def _objects(self):
        listing = await asyncio.to_thread(self._s3.client.list_objects_v2, Bucket=self._bucket)
        return listing.get("Contents", ())

    def _kubeconfig(self, port):
        plane = self._plane
        plane.make_namespace(_NAMESPACE)

        def apply(kind, name, **fields):
            metadata = {"name": name, "namespace": _NAMESPACE}
            plane.apply({"apiVersion": "v1", "kind": kind, "metadata": metadata, **fields})

        apply("Secret", "keys", stringData=ROOT_KEYS)
        apply("ServiceAccount", _ACCOUNT, secrets=[{"name": "keys"}])
        token = (self._folder / "plane" / "tokens.csv").read_text().partition(",")[0]
        file = plane.kubeconfig(self._folder / "kubeconfig", token)
        file.write_text(file.read_text().replace(plane.url, f"https://127.0.0.1:{port}"))
        return file
