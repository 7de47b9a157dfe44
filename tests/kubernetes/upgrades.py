"""From the last release's chart and code to this one's, then to another model and back. The tests run in order."""

import re
from contextlib import contextmanager

from tests.helm.chart import CHART
from tests.kubernetes.load import SteadyLoad, reply_of
from tests.kubernetes.release import TIMEOUT_S
from tests.kubernetes.stand_in.images import RELEASE, release_source
from tests.learning.rig import random_prompts
from tests.services.rig import wait_until
from tests.tools import ROOT


@contextmanager
def replacing_the_cluster(release):
    """The load runs from before the change until after the old cluster has gone."""
    old = release.wait_for_new_cluster()
    with SteadyLoad(release) as load:
        yield load
        release.wait_for_new_cluster(old)
        load.wait_for_replies()


def wait_for_draft(release, version):
    wait_until(lambda: [entry["draft_version"] for entry in release.replicas("target")] == [version], TIMEOUT_S)


def test_the_changelogs_upgrade_fails_no_request_and_keeps_the_keys_and_the_learned_draft(release, models):
    release.apply("install", release_source() / "helm" / "outrider", f"image.tag={RELEASE}")
    release.wait_for_new_cluster()
    version, key = release.train(random_prompts(160, 0)), release.key("api-key")
    [steps] = re.findall(r"```sh\n([^`]*helm upgrade[^`]*)```", (ROOT / "CHANGELOG.md").read_text())

    with replacing_the_cluster(release) as load:
        release.shell(steps)
        load.reconnect()
    assert set(load.replies) == {reply_of(models / "first")}
    assert release.key("api-key") == key
    wait_for_draft(release, version["version"])


def test_an_upgrade_to_another_model_under_the_same_name_fails_no_request(release, models):
    with replacing_the_cluster(release) as load:
        release.apply("upgrade", CHART, "model.target=/tiny/second")
    first, second = reply_of(models / "first"), reply_of(models / "second")
    assert first != second
    assert (load.replies[0], load.replies[-1], set(load.replies)) == (first, second, {first, second})
    wait_for_draft(release, "base")


def test_a_rollback_fails_no_request_and_finds_the_learned_draft_again(release, models):
    with replacing_the_cluster(release) as load:
        release.helm("rollback")
    assert (load.replies[0], load.replies[-1]) == (reply_of(models / "second"), reply_of(models / "first"))
    wait_for_draft(release, "v1")


def test_an_uninstall_finishes(release):
    release.uninstall()
