"""From the chart and images of 0.1.0, in the order of docs/upgrading.md."""

from tests.real_cluster import images, manual
from tests.real_cluster.chats import SteadyChats
from tests.real_cluster.installation import MODELS, names, until
from tests.real_cluster.keepsakes import LIVE, Keepsakes
from tests.real_cluster.kserve_controller import running_kserve
from tests.releases.history import ROOT


def test_an_upgrade_from_0_1_0_keeps_its_records_keys_votes_and_pods(yard, report):
    def versions():
        tags = (pod["spec"]["containers"][0]["image"].split(":")[1] for pod in yard.service_pods())
        return {tag.removesuffix("-torch") for tag in tags}

    old = images.old_source()
    yard.enter_context(running_kserve())
    yard.prepare({"services": {"quantizer": {"gpus": 0}}}, old)
    yard.sh(*manual.blocks("cluster.md", "Install modelyard", source=old))
    yard.connect()
    keepsakes = Keepsakes(yard)
    assert versions() == {images.OLD}
    pods = names(yard.model_pods())

    yard.use_checkout(ROOT)
    (block,) = manual.blocks("upgrading.md", "From 0.1.0 on a cluster")
    stop, upgrade = block.replace("\\\n", "").splitlines()
    with SteadyChats(yard, *LIVE) as chats:
        yard.sh(stop)
        chats.go_on()
        # As that page says, the old gateway may lose chats when NATS restarts, and when it stops.
        yard.sh(upgrade)
        until(lambda: versions() == {images.NEW})
    report("\n  ".join([f"Through the upgrade from {images.OLD}: {chats}.", *chats.lost[-2:]]))
    keepsakes.assert_whole()
    assert names(yard.model_pods()) == pods

    yard.deploy("tiny/first", "later")  # the old values still mean KServe
    assert len(yard.things("inferenceservices", MODELS)) == 3
    yard.sh("modelyard teardown --all --yes --wait")
    assert (yard.things("inferenceservices", MODELS), yard.model_pods()) == ([], [])
    assert yard.stored() == []
