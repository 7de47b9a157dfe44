"""Several drafters and domains on one server: from traffic to a swap, and under the operator's commands."""

import json

import pytest

from outrider import Engine
from outrider_learning.config import Storage
from outrider_learning.registry.registry import Registry
from tests.heads import write_eagle
from tests.learning.rig import publish, random_prompts, supervising, training_of
from tests.services.rig import outrider, serving, wait_until

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "state", "target", "draft")


def write_prompts(path, count, template="{}"):
    texts = (template.format(bytes(prompt).decode()) for prompt in random_prompts(count))
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return path


def report(rig, prompt="Once upon", **speculation):
    return rig.complete(prompt, max_tokens=32, store=False, speculation=speculation).speculation


def test_heads_grow_from_traffic_alone_and_a_purge_takes_them_back(storage, forgetful):
    target, drafts = forgetful, ["eagle", "medusa"]
    training = training_of(drafts, target, learning_rate=1e-3, after_records=48)
    with serving(target, drafts, storage=storage) as rig, supervising(storage, training):
        assert report(rig, length=2)["drafted"] == 0
        assert not list(storage.state_dir.rglob("*.safetensors"))  # that request said store: false
        rig.complete(random_prompts(64), max_tokens=48)
        wait_until(lambda: rig.replica("target")["draft_versions"] == {"eagle": "v1", "medusa": "v2"}, timeout=240)
        assert report(rig, length=2)["draft_version"] == "v1"
        assert report(rig, drafter="medusa", length=2)["drafted"] > 0

        assert "Drafts retired: v1, v2" in outrider(rig, "purge", "default")
        wait_until(lambda: set(rig.replica("target")["draft_versions"].values()) == {"base"})
        assert report(rig, length=2)["drafted"] == 0
        assert not list(storage.state_dir.rglob("*.safetensors"))


def test_a_domain_starts_from_the_shared_draft_and_has_its_own_versions(tmp_path, storage, target, student):
    training = training_of(student, max_domains=1)
    publish(Registry(storage), student)
    with serving(target, student, storage=storage) as rig, supervising(storage, training):
        data = write_prompts(tmp_path / "sql.jsonl", 96, "Tables {} in one query")
        assert "promoted v2" in outrider(rig, "train", "--data", data, "--domain", "sql", "--max-tokens", 48)
        listing = rig.http.get("/admin/drafts").json()
        assert (listing["active"], listing["lineages"]["model/sql"]["active"]) == ("v1", "v2")
        assert listing["versions"][-1]["parent"] == "v1"
        asked = [report(rig, domain="sql"), report(rig, "Tables of mine in one query"), report(rig)]
        assert [one["draft_version"] for one in asked] == ["v2", "v2", "v1"]
        metrics = rig.http.get("/metrics").text
        assert 'outrider_training_loss{lineage="model",registry="' in metrics and "sql" not in metrics

        assert "no room for the domain math" in outrider(rig, "train", "--domain", "math")
        assert "Serving the shared draft" in outrider(rig, "drafts", "rollback", "--domain", "sql")
        assert report(rig, domain="sql")["draft_version"] == "v1"
        assert "too little traffic" in outrider(rig, "train", "--domain", "math", status=1)


def test_the_commands_reach_each_drafter_and_export_both_layouts(tmp_path, storage, deep_target):
    publish(Registry(storage), write_eagle(tmp_path / "learned", seed=1), "eagle")
    with serving(deep_target, [deep_target, write_eagle(tmp_path / "base")], storage=storage) as rig:
        assert rig.replica("target")["draft_versions"] == {"model": "base", "eagle": "v1"}
        assert "a version of eagle" in outrider(rig, "drafts", "pin", "v1", "--drafter", "model", status=1)
        queued = json.loads(outrider(rig, "train", "--no-wait", "--json"))["jobs"]
        assert {job["lineage"] for job in queued} == {"model", "eagle"}
        assert "Serving base, pinned" in outrider(rig, "drafts", "pin", "base", "--drafter", "eagle")
        assert rig.replica("target")["draft_versions"]["eagle"] == "base"
        assert "Serving v1" in outrider(rig, "drafts", "unpin", "--drafter", "eagle")
        for layout in ("original", "speculators"):
            outrider(rig, "drafts", "export", tmp_path / layout, "--version", "v1", "--layout", layout)
            assert "eagle" in Engine(deep_target, tmp_path / layout, kv_cache_gb=0.01).info.drafters
        assert "transformer_layer_config" in (tmp_path / "speculators/config.json").read_text()

        refused = outrider(rig, "drafts", "export", tmp_path / "model", "--layout", "speculators", status=1)
        assert "only an eagle head" in refused and not list((tmp_path / "model").iterdir())
        for body, param in (({"drafter": "mtp"}, "drafter"), ({"drafter": "eagle", "domain": "a"}, "domain")):
            assert rig.http.post("/admin/jobs", json=body).json()["error"]["param"] == param
