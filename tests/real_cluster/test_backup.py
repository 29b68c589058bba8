"""The chart's CronJob, and the restore of docs/backup.md."""

from tests.real_cluster import manual
from tests.real_cluster.installation import is_ready, until
from tests.real_cluster.keepsakes import LIVE, Keepsakes


def test_a_backup_by_the_cronjob_is_restored_into_an_empty_namespace(yard, hub):
    def backups():
        return [key for key in yard.stored() if "/backups/" in key]

    def serve_again():
        pods, records = yard.model_pods(), map(yard.record, LIVE)
        return sum(map(is_ready, pods)) == 2 and all(each["stage"] is None for each in records)

    yard.install()
    yard.sh(*manual.blocks("backup.md", "On a cluster"))
    (early,) = backups()
    keepsakes = Keepsakes(yard)
    yard.upgrade({"backup": {"schedule": "* * * * *", "keep": 1}})
    until(lambda: early not in backups())
    weights, downloaded = set(yard.stored()) - set(backups()), dict(hub.sent)

    yard.lose_namespace()
    yard.change({"backup": {"schedule": None}})
    yard.make_secrets()
    yard.sh(*manual.blocks("backup.md", "Restore into an empty namespace"))
    yard.connect()

    until(serve_again)
    keepsakes.assert_whole(but=("stages", "logs", "device_seconds"))
    assert (set(yard.stored()) - set(backups()), hub.sent) == (weights, downloaded)
