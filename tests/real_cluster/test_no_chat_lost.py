"""Pods come and go under steady chats."""

import contextlib
from pathlib import Path

import psutil

from tests.real_cluster.chats import SteadyChats
from tests.real_cluster.installation import is_ready, names, until


def kill_engine(pod):
    """As the kernel would, with no warning to Kubernetes."""
    container = pod["status"]["containerStatuses"][0]["containerID"].partition("://")[2]
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            if container in Path(f"/proc/{process.pid}/cgroup").read_text():
                process.kill()


def test_no_chat_is_lost_to_a_deleted_pod_a_killed_engine_or_a_helm_upgrade(yard, report):
    def both_ready():
        pods = yard.model_pods()
        return len(pods) == 2 and all(map(is_ready, pods)) and pods

    def restarts():
        statuses = (pod["status"]["containerStatuses"][0] for pod in yard.model_pods())
        return sum(status["restartCount"] for status in statuses)

    yard.install({"settings": {"service_replicas": 2}})
    yard.deploy("tiny/first", "first")
    with SteadyChats(yard, "first") as chats:
        # Each in turn, since a connection that is kept open leads to only one of them.
        for pod in names(until(both_ready)):
            chats.go_on()
            yard.kubectl(f"delete pod {pod}")
            until(both_ready)

        for count, pod in enumerate(both_ready(), 1):
            chats.go_on()
            kill_engine(pod)
            until(lambda count=count: restarts() == count and both_ready())

        chats.go_on()
        services, models = names(yard.service_pods()), names(yard.model_pods())
        yard.upgrade({"defaults": {"podAnnotations": {"example.com/changed": "yes"}}})
        chats.go_on()

    report(f"Through two deleted pods, two killed engines and a helm upgrade: {chats}.")
    assert chats.lost == []
    assert names(yard.service_pods()).isdisjoint(services)
    assert names(yard.model_pods()) == models
    assert "restore" not in [run["name"] for run in yard.record("first")["stages"]]
