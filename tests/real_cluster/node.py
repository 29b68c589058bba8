"""Starts Kubernetes on a booted node, with DNS, a registry and S3. All end when the node does."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import requests
import trustme

from tests.cluster.control_plane import ControlPlane
from tests.cluster.programs import until_up
from tests.real_cluster.namespaces import ADDRESS, SERVICES, on_node
from tests.real_cluster.programs import CACHE

FOLDER = Path(os.environ.get("MODELYARD_TEST_NODE", CACHE / "node"))
KUBECONFIG = FOLDER / "kubeconfig"
LOGS = FOLDER / "var/log"
REGISTRY = "127.0.0.1:5000"
# Where the node looks for each registry's images, which is its own registry for all.
MIRRORS = FOLDER / "mirrors"
PAUSE = "registry.example.com/pause:1"
S3 = f"http://{ADDRESS}:9000"
_PORT = 6443
_PODS = f"{ADDRESS.rpartition('.')[0]}.0/24"


def control_plane():
    plane = ControlPlane(FOLDER, _PORT, secret())
    plane.url = f"https://{ADDRESS}:{_PORT}"  # the address that its certificate names
    return plane


def secret():
    """The administrator's token, and both keys of S3."""
    return (FOLDER / "secret").read_text()


def start():
    _write("secret", secrets.token_hex(16))
    _start_registry()
    _start_s3()
    plane = _start_control_plane()
    _start_dns()
    _start_kubelet(plane)


def _start_registry():
    storage = {"filesystem": {"rootdirectory": str(CACHE / "registry")}}
    config = {"version": "0.1", "storage": storage, "http": {"addr": REGISTRY}}
    _write(MIRRORS / "_default/hosts.toml", f'server = "http://{REGISTRY}"\n[host]\n')
    command = on_node("docker-registry", "serve", _write("registry.yaml", config))
    _start("registry", command, lambda: requests.get(f"http://{REGISTRY}/v2/", timeout=10).ok)


def _start_s3():
    _start(
        "minio",
        ["minio", "server", "--quiet", "--address", S3.removeprefix("http://"), FOLDER / "s3"],
        lambda: requests.get(f"{S3}/minio/health/cluster", timeout=10).ok,
        MINIO_ROOT_USER=secret(),
        MINIO_ROOT_PASSWORD=secret(),
        MINIO_BROWSER="off",
        MINIO_UPDATE="off",
    )


def _start_control_plane():
    plane, key = control_plane(), FOLDER / "sa.key"
    plane.kubeconfig(KUBECONFIG, secret()).chmod(0o600)
    trustme.CA().private_key_pem.write_to_path(key)
    tokens = _write("tokens.csv", f"{secret()},admin,admin,system:masters\n")
    etcd = "http://127.0.0.1:2379"
    urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    _start("etcd", ["etcd", f"--data-dir={FOLDER / 'etcd'}", "--unsafe-no-fsync", *urls])
    api = [
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        f"--advertise-address={ADDRESS}",
        f"--secure-port={_PORT}",
        f"--cert-dir={plane.certificate.parent}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        "--feature-gates=SizeBasedListCostEstimate=false",  # which needs a later etcd
        "--kubelet-preferred-address-types=InternalIP",
        "--service-account-issuer=https://kubernetes.default.svc",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-cluster-ip-range={SERVICES}",
    ]
    _start("kube-apiserver", api, plane.is_ready)
    alone = [f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0"]
    keys = [f"--service-account-private-key-file={key}", f"--root-ca-file={plane.certificate}"]
    plugins = f"--flex-volume-plugin-dir={FOLDER / 'plugins'}"  # else it makes one in /usr
    _start("kube-controller-manager", ["kube-controller-manager", *alone, *keys, plugins])
    _start("kube-scheduler", ["kube-scheduler", *alone])
    return plane


def _start_dns():
    """It knows the cluster's names, and forwards no others."""
    zones = f". {{\n kubernetes cluster.local {{\n kubeconfig {KUBECONFIG} test\n }}\n errors\n}}\n"
    _start("coredns", ["coredns", "-conf", _write("Corefile", zones)])


def _start_kubelet(plane):
    addresses = {"type": "host-local", "subnet": _PODS, "gateway": ADDRESS}
    bridge = {"type": "bridge", "bridge": "pods", "isDefaultGateway": True, "hairpinMode": True}
    network = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge | {"ipam": addresses}]}
    cni = _write("cni/pods.conflist", network).parent
    containerd = f"""
        version = 2
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{PAUSE}"
        restrict_oom_score_adj = true
        disable_apparmor = true
        disable_hugetlb_controller = true
        cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{cni}"}}
        registry = {{config_path = "{MIRRORS}"}}
    """
    _start(
        "containerd",
        on_node("containerd", "--config", _write("containerd.toml", containerd)),
        lambda: not subprocess.run(on_node("ctr", "version"), capture_output=True).returncode,  # noqa: PLW1510
    )
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "protectKernelDefaults": True,
        "oomScoreAdj": 0,
        "failSwapOn": False,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    proxy = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(KUBECONFIG)},
        "mode": "iptables",
        "clusterCIDR": _PODS,
        "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0},  # else it sets the size of the machine's table
    }
    identity = [f"--kubeconfig={KUBECONFIG}", f"--node-ip={ADDRESS}"]
    _start(
        "kubelet",
        on_node("kubelet", "--config", _write("kubelet.yaml", kubelet), *identity),
        lambda: "KubeletReady" in plane.send("GET", None, "nodes/node").text,
    )
    _start(
        "kube-proxy",
        on_node("kube-proxy", "--config", _write("kube-proxy.yaml", proxy)),
        lambda: requests.get("http://127.0.0.1:10256/healthz", timeout=10).ok,
    )


def _write(name, content):
    file = FOLDER / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    return file


def _start(name, command, answers=lambda: True, **variables):
    log = LOGS / f"{name}.log"
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | variables,
            start_new_session=True,
        )
    until_up(process, log, answers)


if __name__ == "__main__":
    start()
