"""The admin routes and their commands, on a real engine."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from outrider import Engine
from outrider_learning.config import Storage
from outrider_learning.deployment.deployment import Deployment
from outrider_learning.deployment.record import DeploymentRecord
from outrider_learning.log.record import decode
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.registry.registry import Registry
from outrider_learning.registry.state import Lease
from outrider_learning.storage.replay_buffer import ReplayBuffer
from outrider_services.gateway.auth import ApiKey
from tests.learning.rig import fill, publish, random_prompts, random_record, supervising, training_of
from tests.services.rig import outrider, serving, wait_until, with_keys

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "state", "target", "draft")


def version_served(rig):
    return rig.complete(max_tokens=2, store=False).speculation["draft_version"]


def logged(rig, storage):
    wait_until(lambda: rig.replica("target")["query_log"]["queued"] == 0)
    return [decode(payload) for payload in SqliteLog(storage).read()]


@contextmanager
def learning(target, draft, storage):
    with serving(target, draft, storage=storage) as rig, supervising(storage, training_of(draft)):
        yield rig


def test_only_keys_that_opt_in_are_logged_and_an_opt_out_is_not_even_remembered(target, student, storage):
    keys = [ApiKey("in", "key-in", True), ApiKey("silent", "key-silent"), ApiKey("out", "key-out", False)]
    with serving(target, student, with_keys(keys, None), storage=storage) as rig:
        outcomes = {}
        for key, store in (*((key, True) for key in keys), (keys[0], False)):
            rig.client.api_key = key.secret
            before = rig.replica("target")["drafters"]["lookup"]["remembered_tokens"]
            rig.complete(store=store)
            remembered = rig.replica("target")["drafters"]["lookup"]["remembered_tokens"] > before
            outcomes[key.tenant, store] = (remembered, rig.client.models.list().data[0].learns_from_requests)
        [record] = logged(rig, storage)
    assert (record.tenant, record.fingerprint, bytes(record.trace.tokens[:9].tolist())) == (
        "in",
        "target",
        b"Once upon",
    )
    assert outcomes == {
        ("in", True): (True, True),
        ("silent", True): (True, False),
        ("out", True): (False, False),
        ("in", False): (False, True),
    }


def test_no_learn_logs_nothing_but_serves_pins_rolls_back_and_exports(target, student, noisy_draft, storage, tmp_path):
    registry = Registry(storage)
    publish(registry, noisy_draft)
    publish(registry, target)
    with serving(target, student, storage=storage, learn=False) as rig:
        assert rig.complete(speculation=4, max_tokens=21).speculation == {
            "steps": 5,
            "drafted": 16,
            "accepted": 16,
            "draft_version": "v2",
        }
        assert SqliteLog(storage).read() == []
        assert "--no-learn" in outrider(rig, "train", status=1)
        assert (refusal := rig.http.post("/admin/gain")).status_code == 409 and "--no-learn" in refusal.text
        assert (outrider(rig, "drafts", "pin", "base"), version_served(rig)) == ("Serving base, pinned\n", "base")
        assert "base is pinned" in outrider(rig, "drafts", "rollback", status=1)
        assert (outrider(rig, "drafts", "unpin"), version_served(rig)) == ("Serving v2\n", "v2")
        assert (outrider(rig, "drafts", "rollback"), version_served(rig)) == ("Serving v1\n", "v1")
        assert "no draft 'v7'" in outrider(rig, "drafts", "pin", "v7", status=1)
        rows = [line.split()[:2] for line in outrider(rig, "drafts", "list").splitlines()[2:]]
        assert rows == [["base", "base"], ["v1", "active"], ["v2", "rolled"]]

        folder = tmp_path / "exported"
        outrider(rig, "drafts", "export", folder)
        assert "not an empty folder" in outrider(rig, "drafts", "export", folder, "--version", "base", status=1)
    exported, original = (AutoModelForCausalLM.from_pretrained(path) for path in (folder, noisy_draft))
    assert torch.equal(exported.lm_head.weight, original.lm_head.weight)
    assert AutoTokenizer.from_pretrained(folder).chat_template
    assert Engine(target, folder, kv_cache_gb=0.01).info.draft_version == "base"


def test_a_replica_that_is_added_after_a_swap_has_the_new_version(target, student, storage):
    with serving(target, student, storage=storage) as rig:
        version = publish(Registry(storage), target)
        wait_until(lambda: rig.replica("target")["draft_checksum"] == version.checksum)
        rig.run(rig.replicas.add_target()).result()
        assert [status["draft_checksum"] for status in rig.statuses("target")] == [version.checksum] * 2


def test_a_damaged_version_is_refused_and_a_retired_one_does_not_linger(target, student, storage, tmp_path):
    registry = Registry(storage)
    publish(registry, student, tenants=["alice"])
    with serving(target, student, storage=storage) as rig:
        version = publish(registry, target, tenants=["alice", "bob"])
        wait_until(lambda: rig.replica("target")["draft_checksum"] == version.checksum)
        os.truncate(storage.state_dir / "checkpoints" / storage.namespace / "v1" / "model.safetensors", 1000)
        assert "checksum" in outrider(rig, "drafts", "export", tmp_path / "out", "--version", "v1", status=1)
        assert list((tmp_path / "out").iterdir()) == []

        outrider(rig, "drafts", "export", tmp_path / "out")
        output = outrider(rig, "purge", "bob")
        assert "Drafts retired: v2" in output
        assert "Not erased: the export of v2 made at" in output
        assert version_served(rig) == "base"
        status = wait_until(lambda: (status := rig.replica("target"))["draft_error"] and status)
        assert "v1 is damaged" in status["draft_error"]


def test_once_a_purge_has_answered_nothing_of_the_tenant_is_left_or_comes_later(target, student, storage):
    def cached_tokens(tenant):
        rig.client.api_key = f"key-{tenant}"
        return rig.complete("Account 1234. " * 8, max_tokens=2).usage.prompt_tokens_details.cached_tokens

    keys = [ApiKey(tenant, f"key-{tenant}", True) for tenant in ("ann", "bob")]
    with serving(target, student, with_keys(keys), storage=storage) as rig, ThreadPoolExecutor() as pool:
        assert [bool(cached_tokens(tenant)) for tenant in ("ann", "bob", "bob")] == [False, False, True]
        with rig.holding():
            running = pool.submit(rig.complete, "Account 1234. " * 9)
            wait_until(rig.num_in_engine)
            assert rig.http.post("/admin/purge", json={"tenant": "bob"}).json()["remains"] == []
        assert running.result().choices[0].text
        assert [record.tenant for record in logged(rig, storage)] == ["ann"]
        assert [bool(cached_tokens(tenant)) for tenant in ("ann", "bob")] == [True, False]
        rig.http.post("/admin/purge", json={"tenant": "ann"}).raise_for_status()
        rig.http.post("/admin/purge", json={"tenant": "bob"}).raise_for_status()
        assert rig.replica("target")["drafters"]["lookup"]["remembered_tokens"] == 0


def test_a_tenant_that_was_never_logged_can_be_purged_after_its_key_is_gone(target, storage):
    access = with_keys([ApiKey("leaver", "unused")])
    with serving(target, target, access, storage=storage) as rig:
        rig.complete()
        access.set_keys([])
        wait_until(lambda: rig.http.post("/admin/purge", json={"tenant": "leaver"}).is_success)
        assert rig.replica("target")["drafters"]["lookup"]["remembered_tokens"] == 0


def test_a_purge_is_not_reported_as_done_before_a_trainer_has_done_its_part(target, storage, monkeypatch):
    monkeypatch.setattr("outrider_services.gateway.admin.purges._TIMEOUT_S", 1)
    stuck = Lease(token="a", expires=time.time() + 1000, trainer={"role": "trainer", "error": "its disk has failed"})
    Registry(storage).update(lambda state: state.take_lease(stuck))
    with serving(target, target, storage=storage) as rig:
        response = rig.http.post("/admin/purge", json={"tenant": "default"})
    assert response.status_code == 503
    assert "a trainer has not erased its part (its disk has failed)" in response.json()["error"]["message"]


def test_a_purge_that_was_cut_short_is_finished_by_a_start_that_does_not_learn(target, student, storage):
    publish(Registry(storage), target, tenants=["bob"])
    fill(storage, [random_record(tenant="bob")])
    deployment = Deployment(storage)
    deployment.add(DeploymentRecord(purges={"bob": time.time()}))
    deployment.read()
    with serving(target, student, storage=storage, learn=False) as rig:
        assert (version_served(rig), rig.replica("target")["draft_swaps"]) == ("base", 0)
        wait_until(lambda: rig.replica("target")["finished_purges"])
    assert (Registry(storage).store.list_versions(), ReplayBuffer(storage).contents().records) == ([], 0)


def test_activate_undoes_a_rollback_and_adopts_a_copied_draft(target, student, storage, tmp_path):
    def call(action, **body):
        return rig.http.post(f"/admin/drafts/{action}", json=body)

    publish(Registry(storage), student)
    staging = Deployment(replace(storage, state_dir=tmp_path / "staging")).registry()
    for _ in range(2):
        copy = publish(staging, target, deployment="staging")
    with serving(target, student, storage=storage) as rig:
        assert call("rollback").json()["active"] == "base"
        assert outrider(rig, "drafts", "activate", "v1") == "Serving v1\n"
        shutil.copytree(staging.store._path("v2"), Registry(storage).store._path("v2"))
        assert "a copy of another deployment's" in call("pin", version="v2").json()["error"]["message"]
        assert call("activate", version="v2").json().items() >= {"active": "v2", "pinned": None}.items()
        wait_until(lambda: rig.replica("target")["draft_checksum"] == copy.checksum)


def test_purge_works_with_no_server(storage, student):
    fill(storage, [random_record(0, tenant="alice"), random_record(1, tenant="bob")])
    command = ["purge", "bob", "--state-dir", storage.state_dir]
    assert "registry is in Redis" in outrider(None, *command, status=1)
    assert ReplayBuffer(storage).contents().tenants == {"alice": 1}
    fill(storage, [random_record(2, tenant="bob")])
    publish(Registry(storage), student, tenants=["bob"])
    (storage.state_dir / "checkpoints" / storage.namespace / "v1" / "manifest.json").write_text("damaged")
    assert "Erased 1 records of bob. Drafts retired: v1." in outrider(None, *command)
    assert Registry(storage).store.list_versions() == []
    assert ReplayBuffer(storage).contents().tenants == {"alice": 1}
    assert "knows no tenant 'bbo'" in outrider(None, "purge", "bbo", *command[2:], status=1)
    assert "no state folder" in outrider(None, "purge", "bob", "--state-dir", storage.state_dir / "typo", status=1)


def test_damaged_state_stops_learning_with_a_message_and_not_serving(target, student, storage):
    storage.folder.mkdir(parents=True)
    for name in ("log", "registry"):
        (storage.folder / f"{name}.sqlite").write_bytes(b"garbage" * 1000)
    with serving(target, student, storage=storage) as rig:
        assert rig.complete().speculation["draft_version"] == "base"
        assert "log.sqlite" in wait_until(lambda: rig.replica("target")["query_log"]["error"])
        assert "registry.sqlite" in rig.http.get("/admin/status").json()["learning"]["error"]
        assert rig.http.get("/admin/drafts").status_code == 503
        (storage.folder / "log.sqlite").unlink()
        assert len(logged(rig, storage)) == 1


def test_jobs_are_queued_once_listed_and_cancelled(rig):
    job = rig.http.post("/admin/jobs").json()
    assert job["state"] == "queued"
    assert rig.http.post("/admin/jobs", json={"loss": "jsd"}).json() == job | {"loss": "jsd"}
    for flag in ("--pause", "--resume"):
        outrider(rig, "train", flag)
        assert rig.http.get("/admin/status").json()["learning"]["paused"] == (flag == "--pause")
    assert job["id"] in outrider(rig, "train", "--history")
    assert json.loads(outrider(rig, "train", "--cancel", job["id"], "--json"))["state"] == "cancelled"
    assert rig.http.get(f"/admin/jobs/{job['id']}").json()["state"] == "cancelled"
    assert "no job 'job?1'" in outrider(rig, "train", "--status", "job?1", status=1)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("jobs", {"loss": "mse"}, 400, "loss"),
        ("jobs", {"epochs": 2}, 400, "epochs is not supported"),
        ("jobs/job-0/cancel", {}, 404, "no job 'job-0'"),
        ("gain", {"domain": "sql"}, 400, "domain is not supported"),
        ("drafts/pin", {}, 400, "version is required"),
        ("drafts/pin", {"version": "../v1"}, 404, "no draft"),
        ("drafts/rollback", {}, 409, "nothing to roll back"),
        ("learning", {"paused": "yes"}, 400, "paused"),
        ("purge", {"tenant": ""}, 400, "tenant"),
        ("purge", {"tenant": "defualt"}, 404, "no tenant 'defualt'"),
        ("forget", {"store": "/elsewhere"}, 404, "no checkpoint store"),
        ("drafts/activate", {"version": "v9"}, 404, "no draft"),
    ],
)
def test_a_bad_admin_call_names_the_cause(rig, path, body, status, message):
    response = rig.http.post(f"/admin/{path}", json=body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_only_a_drafts_own_files_can_be_downloaded(rig):
    assert rig.http.get("/admin/drafts/base/files/config.json").json()["model_type"] == "llama"
    assert rig.http.get("/admin/drafts/base/files/%2E%2E").status_code == 404
    assert rig.http.get("/admin/drafts/base/files/config.json?offset=-1").status_code == 400


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://example.org"}, {"Origin": "null"}, {"Host": "example.org"}], ids=str
)
def test_a_page_from_another_site_cannot_use_open_admin_routes(rig, headers):
    assert rig.http.post("/admin/drafts/unpin", headers=headers).status_code == 403
    assert rig.http.post("/admin/drafts/unpin", headers={"Origin": rig.url}).status_code == 200


def test_every_admin_route_needs_the_key(target):
    with serving(target, target, with_keys([], "admin-key")) as rig:
        gets = ["drafts", "drafts/base/files", "drafts/base/files/config.json", "jobs", "jobs/a", "gain"]
        posts = ["drafts/pin", "drafts/unpin", "drafts/rollback", "jobs", "jobs/a/cancel", "learning", "purge", "gain"]
        calls = [("GET", path) for path in gets] + [("POST", path) for path in posts]
        assert {rig.http.request(method, f"/admin/{path}").status_code for method, path in calls} == {401}
        assert "--admin-key" in outrider(rig, "drafts", "list", status=1)
        assert "base" in outrider(rig, "drafts", "list", "--admin-key", "admin-key")


def test_train_warms_a_draft_from_a_file_and_names_the_line_that_was_refused(target, student, storage, tmp_path):
    lines = [bytes(prompt).decode() for prompt in random_prompts(160)]
    lines[6] = "x" * 600
    (tmp_path / "prompts.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    with learning(target, student, storage) as rig:
        before = rig.chat(speculation=4, max_tokens=200, store=False)
        output = outrider(rig, "train", "--data", tmp_path / "prompts.txt", "--max-tokens", 64, status=1)
        after = rig.chat(speculation=4, max_tokens=200, store=False)
    assert "prompts.txt, line 13: HTTP 400: the context holds 512 tokens" in output
    assert "Ran 159 of 160 prompts" in output
    assert "promoted v1" in output
    assert after.choices[0].message.content == before.choices[0].message.content
    assert after.speculation["draft_version"] == "v1"
    assert after.speculation["steps"] < before.speculation["steps"]


def test_bench_logs_nothing_unless_it_measures_learning(target, student, storage, tmp_path):
    (workload := tmp_path / "first.txt").write_text("\n".join(bytes(prompt).decode() for prompt in random_prompts(160)))
    options = ["--learn", workload, "--after", 160]
    with learning(target, student, storage) as rig:
        outrider(rig, "bench", "--workload", workload, "--rounds", 2, "--max-tokens", 2)
        assert rig.replica("target")["query_log"] == {"logged": 0, "queued": 0, "dropped": 0, "error": None}
        assert "Over a new server" in outrider(rig, "bench", *options, "--json", tmp_path / "run.json")
        assert rig.replica("target")["query_log"]["logged"] == 160
        assert "learned already" in outrider(rig, "bench", *options, status=2)
        assert rig.http.get("/admin/status").json()["learning"].items() >= {"pinned": None, "paused": False}.items()
    run = json.loads((tmp_path / "run.json").read_text())
    [gain], [job] = run["gains"], run["jobs"]
    assert (job["state"], gain["requests"], gain["versions"]) == ("promoted", 160, {"model": "v1"})
    assert gain["over_base_draft"] > 1 and run["training"]["jobs"] == 1
