"""A split cluster with a fault-tolerant head, under the real operator. The tests run in order."""

from tests.helm.chart import CHART
from tests.kubernetes.load import reply_of
from tests.kubernetes.release import TIMEOUT_S, stream
from tests.learning.rig import random_prompts
from tests.services.rig import wait_until

SPLIT = ["placement=split", "draft.replicas=2", "draft.gpus=0.5", "target.replicas=2", "options.draft_kv_cache_gb=0.05"]


def test_an_install_streams_a_reply_through_the_service(release, models):
    release.apply("install", CHART, *SPLIT, "options.draft_deadline_ms=2000", "head.faultTolerance.enabled=true")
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


def test_an_uninstall_leaves_only_the_claims_that_the_docs_name(release):
    release.uninstall()
    claims = {claim["metadata"]["name"] for claim in release.list("persistentvolumeclaims")}
    assert claims == {"tiny", "outrider-checkpoints", "data-outrider-redis-0", "data-outrider-head-redis-0"}
