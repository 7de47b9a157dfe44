"""From the last release's chart and code to this one's, then to another model and back. The tests run in order."""

from itertools import groupby

from tests.helm.chart import CHART
from tests.kubernetes.load import reply_of, steady_load
from tests.kubernetes.release import TIMEOUT_S
from tests.kubernetes.stand_in.images import RELEASE, release_source
from tests.learning.rig import random_prompts
from tests.services.rig import wait_until


def change_under_load(release, change):
    """Returns the texts that clients got from before the change until the old cluster had gone, without repeats."""
    old = release.wait_for_new_cluster()
    with steady_load(release) as replies:
        wait_until(lambda: replies)
        change()
        release.wait_for_new_cluster(old)
        count = len(replies)
        wait_until(lambda: len(replies) > count + 10)
    return [text for text, _ in groupby(replies)]


def test_an_upgrade_from_the_release_fails_no_request_and_keeps_the_keys_and_the_learned_draft(release, models):
    release.apply("install", release_source() / "helm" / "outrider", f"image.tag={RELEASE}")
    release.wait_for_new_cluster()
    version, key = release.train(random_prompts(160, 0)), release.key("api-key")

    assert change_under_load(release, lambda: release.apply("upgrade", CHART)) == [reply_of(models / "first")]
    assert release.key("api-key") == key
    wait_until(
        lambda: [entry["draft_checksum"] for entry in release.replicas("target")] == [version["checksum"]], TIMEOUT_S
    )


def test_an_upgrade_to_another_model_under_the_same_name_fails_no_request(release, models):
    texts = change_under_load(release, lambda: release.apply("upgrade", CHART, "model.target=/tiny/second"))
    first, second = reply_of(models / "first"), reply_of(models / "second")
    assert first != second
    assert (texts[0], texts[-1], set(texts)) == (first, second, {first, second})


def test_a_rollback_fails_no_request_and_finds_the_learned_draft_again(release, models):
    texts = change_under_load(release, lambda: release.helm("rollback"))
    assert (texts[0], texts[-1]) == (reply_of(models / "second"), reply_of(models / "first"))
    wait_until(lambda: [entry["draft_version"] for entry in release.replicas("target")] == ["v1"])


def test_an_uninstall_finishes(release):
    release.uninstall()
