"""The default layout with HTTPS, a prefetched model cache and the retraining CronJob. The tests run in order."""

from tests.helm.chart import CHART
from tests.kubernetes.load import reply_of
from tests.kubernetes.release import stream
from tests.learning.rig import random_prompts


def test_an_install_streams_a_reply_over_https(release, models):
    release.add_certificate("certificate")
    cache = "modelCache.persistent=true", "modelCache.prefetch=true"
    release.apply("install", CHART, "tls.secret=certificate", "retraining.enabled=true", *cache)
    release.wait_for_new_cluster()
    assert "".join(stream(release.client())) == reply_of(models / "first")


def test_the_cron_job_promotes_a_draft(release):
    release.send(random_prompts(160, 0))
    release.shell("kubectl create job now --from=cronjob/outrider-retrain")
    release.shell("kubectl wait job/now --for=condition=Complete --timeout=300s && kubectl delete job now")
    assert release.admin("drafts")["active"] == "v1"


def test_an_uninstall_finishes(release):
    release.uninstall()
