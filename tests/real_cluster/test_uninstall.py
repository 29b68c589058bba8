"""What teardown and `helm uninstall` leave."""

from tests.real_cluster import manual
from tests.real_cluster.installation import MODELS, is_ready, until
from tests.tiny_models import build_adapter

# Kubernetes never deletes a StatefulSet's volume by itself.
RECORDS = "persistentvolumeclaim/data-modelyard-nats-0"


def test_uninstall_alone_stops_the_models_and_after_a_teardown_nothing_is_left(
    yard, tiny_llama, tmp_path
):
    teardown, uninstall, delete = manual.blocks("cluster.md", "Uninstall")[0].splitlines()
    (install,) = manual.blocks("cluster.md", "3. Install")
    yard.prepare({"settings": {"service_replicas": 2}})
    until(lambda: "configmap/kube-root-ca.crt" in yard.inventory())
    empty = yard.inventory()
    yard.sh(install)
    yard.connect()
    yard.deploy(build_adapter(tmp_path / "lora", tiny_llama), "lora", "--base-model=tiny/first")
    text, stored = yard.greedy("lora"), yard.stored()

    yard.sh(uninstall)
    until(lambda: not yard.things("pods", ""))
    assert (yard.inventory() - empty, yard.stored()) == ({RECORDS}, stored)

    yard.sh(install)
    yard.connect()
    until(lambda: any(map(is_ready, yard.model_pods())) and not yard.record("lora")["stage"])
    assert yard.greedy("lora") == text

    yard.sh(teardown)
    assert yard.kubectl(f"get deployments,replicasets,pods,services,pdb -l {MODELS} -o name") == ""
    assert yard.stored() == []
    yard.sh(uninstall)
    until(lambda: not yard.things("pods", ""))
    assert yard.inventory() - empty == {RECORDS}
    yard.sh(delete)
    assert "modelyard" not in yard.sh("kubectl get ns,pods,clusterroles,clusterrolebindings -A")
