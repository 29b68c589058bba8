"""A real etcd and kube-apiserver on loopback, and an administrator's client for them."""

import contextlib
import gzip
import json
import os
import random
import secrets
from pathlib import Path

import requests
import trustme
import yaml

from modelyard.system.processes import free_port
from tests.cluster.programs import program, server, until_up

_GROUPS = {
    "inferenceservices": "serving.kserve.io/v1beta1",
    "roles": "rbac.authorization.k8s.io/v1",
    "rolebindings": "rbac.authorization.k8s.io/v1",
    "deployments": "apps/v1",
    "statefulsets": "apps/v1",
    "poddisruptionbudgets": "policy/v1",
    "cronjobs": "batch/v1",
    "jobs": "batch/v1",
    "ingresses": "networking.k8s.io/v1",
    "networkpolicies": "networking.k8s.io/v1",
    "customresourcedefinitions": "apiextensions.k8s.io/v1",
    "subjectaccessreviews": "authorization.k8s.io/v1",
    "selfsubjectrulesreviews": "authorization.k8s.io/v1",
}
_PLURALS = {"ingress": "ingresses", "networkpolicy": "networkpolicies"}


class ControlPlane:
    def __init__(self, folder, port, token):
        self.port = port
        self.url = f"https://127.0.0.1:{port}"
        self.certificate = folder / "certs" / "apiserver.crt"
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify = str(self.certificate)
        self._session.headers["Authorization"] = f"Bearer {token}"

    def send(
        self, method, namespace, path, body=None, kind="application/json", token=None, **query
    ):
        """`path` starts with a resource's plural, as in `pods/NAME/status`."""
        group = _GROUPS.get(path.partition("/")[0])
        scope = f"namespaces/{namespace}/" if namespace else ""
        url = f"{self.url}/{f'apis/{group}' if group else 'api/v1'}/{scope}{path}"
        headers = {"Content-Type": kind} | ({"Authorization": f"Bearer {token}"} if token else {})
        data = None if body is None else json.dumps(body)
        return self._session.request(method, url, query, data, headers, timeout=120)

    def call(self, *arguments, **options):
        response = self.send(*arguments, **options)
        assert response.ok, response.text
        return response.json()

    def apply(self, thing):
        """Strictly: an unknown field, or a warning such as Pod Security's, fails the test."""
        metadata, kind = thing["metadata"], thing["kind"].lower()
        response = self.send(
            "PATCH",
            metadata.get("namespace"),
            f"{_PLURALS.get(kind, f'{kind}s')}/{metadata['name']}",
            thing,
            "application/apply-patch+yaml",
            fieldManager="test",
            force="true",
            fieldValidation="Strict",
        )
        assert response.ok, response.text
        assert "Warning" not in response.headers, response.headers["Warning"]
        return response.json()

    def merge(self, namespace, path, patch):
        kind = "application/merge-patch+json"
        return self.call("PATCH", namespace, path, patch, kind, fieldValidation="Strict")

    def items(self, namespace, plural):
        return {e["metadata"]["name"]: e for e in self.call("GET", namespace, plural)["items"]}

    def make_namespace(self, name, **labels):
        metadata = {"name": name, "labels": labels}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def token(self, namespace, account):
        request = {"spec": {"expirationSeconds": 3600}}
        path = f"serviceaccounts/{account}/token"
        return self.call("POST", namespace, path, request)["status"]["token"]

    def kubeconfig(self, file, token):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        file.write_text(yaml.safe_dump(config))
        return file

    def is_ready(self):
        return self._session.get(f"{self.url}/readyz", timeout=10).ok


def kserve_crd():
    full = os.environ.get("MODELYARD_TEST_KSERVE_CRD")
    small = Path(__file__).with_name("small_crd.yaml")
    text = gzip.decompress(Path(full).read_bytes()) if full else small.read_bytes()
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


@contextlib.contextmanager
def running_control_plane(folder):
    etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    token, key, log = secrets.token_hex(16), folder / "sa.key", folder / "apiserver.log"
    plane = ControlPlane(folder, free_port(), token)
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    trustme.CA().private_key_pem.write_to_path(key)
    etcd_command = [
        program("etcd"),
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={etcd}",
        f"--advertise-client-urls={etcd}",
        f"--listen-peer-urls={peer}",
        f"--initial-advertise-peer-urls={peer}",
        f"--initial-cluster=default={peer}",
        "--unsafe-no-fsync",
    ]
    command = [
        program("kube-apiserver"),
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={plane.port}",
        f"--cert-dir={folder / 'certs'}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        f"--service-account-issuer={plane.url}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-cluster-ip-range=127.{random.randrange(1, 255)}.0.0/16",
    ]
    with server(etcd_command, folder / "etcd.log"), server(command, log) as process:
        until_up(process, log, plane.is_ready)
        plane.apply(kserve_crd())
        until_up(process, log, lambda: plane.send("GET", "default", "inferenceservices").ok)
        yield plane
