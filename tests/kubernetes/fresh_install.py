"""A split cluster with a fault-tolerant head, under the real operator. The tests run in order."""

from tests.helm.chart import CHART
from tests.kubernetes.load import SteadyLoad, reply_of
from tests.kubernetes.release import TIMEOUT_S, stream
from tests.learning.rig import random_prompts
from tests.services.rig import wait_until

SPLIT = [
    "placement=split",
    "draft.replicas=2",
    "draft.gpus=0.5",
    "target.replicas=2",
    "head.faultTolerance.enabled=true",
]
SPLIT += ["options.draft_kv_cache_gb=0.05", "options.draft_deadline_ms=2000"]


def test_an_install_streams_a_reply_through_the_service(release, models):
    release.apply("install", CHART, *SPLIT)
    release.wait_for_new_cluster()
    pieces = stream(release.client())
    assert len(pieces) > 1
    assert "".join(pieces) == reply_of(models / "first")


def test_a_job_promotes_a_draft_on_every_replica(release):
    version = release.train(random_prompts(160, 0))

    def serving(role, field):
        return [entry[field] for entry in release.replicas(role)]

    wait_until(lambda: serving("draft", "draft_checksum") == [version["checksum"]] * 2, TIMEOUT_S)
    wait_until(lambda: serving("target", "draft_version") == [version["version"]] * 2, TIMEOUT_S)


def test_a_new_replica_count_changes_the_live_cluster_and_fails_no_request(release):
    cluster = release.wait_for_new_cluster()
    with SteadyLoad(release):
        release.apply("upgrade", CHART, *SPLIT, "gateway.replicas=2", "target.replicas=1")
        wait_until(lambda: [len(release.replicas(role)) for role in ("gateway", "target")] == [2, 1], TIMEOUT_S)
        assert release.wait_for_new_cluster() == cluster


def test_losing_the_head_fails_no_request(release):
    cluster = release.wait_for_new_cluster()
    with SteadyLoad(release) as load:
        release.shell("kubectl delete pod -l ray.io/node-type=head --grace-period=1")
        wait_until(lambda: release.list("pods", labelSelector="ray.io/node-type=head"))
        assert release.wait_for_new_cluster() == cluster
        wait_until(lambda: len(release.replicas("gateway")) == 2, TIMEOUT_S)
        load.wait_for_replies()


def test_an_uninstall_leaves_only_the_claims_that_the_docs_name(release):
    release.uninstall()
    claims = {claim["metadata"]["name"] for claim in release.list("persistentvolumeclaims")}
    assert claims == {"tiny", "outrider-checkpoints", "data-outrider-redis-0", "data-outrider-head-redis-0"}
