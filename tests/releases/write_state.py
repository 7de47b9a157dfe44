"""Has a release serve and train two tiny models, and packs them with the state that it leaves. See README.md."""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

from inventory import open_storage, probe, take_inventory

import outrider
from outrider_learning.log.sqlite import SqliteLog
from outrider_learning.purge.purge import purge
from outrider_services.gateway.auth import ApiKey
from tests import tiny
from tests.learning.rig import random_prompts, start, supervising, training_of
from tests.services.rig import serving, wait_until, with_keys

SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


def write_models(root):
    """The target's next token depends on the last alone, and the draft has a flaw: both are quick to learn."""
    model = tiny.build_model(**SHAPE)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.zero_()
    tiny.save(model, root / "target", max_shard_size="40KB")
    model.lm_head.weight.data[:16] *= 2
    tiny.save(model, root / "draft")


def send(rig, tenant, prompts, **options):
    rig.client.api_key = f"key-of-{tenant}"
    rig.complete(prompts, max_tokens=64, **options)


def train(registry, lineage):
    job_id = registry.update(lambda state: state.request_job("manual", lineage=lineage)).id
    job = wait_until(lambda: (job := registry.read().job(job_id)).is_over and job, timeout=600)
    print(job.lineage, job.state, job.reason)
    assert job.state == "promoted", "training is random: run it again"


def write_state(root):
    storage, target, drafts = open_storage(root), root / "target", [root / "draft", "eagle"]
    deployment = start(storage)
    registry, training = deployment.registry(), training_of(drafts, target, max_domains=1, busy_share=1)
    access = with_keys([ApiKey(tenant, f"key-of-{tenant}", learn=True) for tenant in ("ann", "bob", "leaver")])
    questions = [f"Tables {bytes(prompt[:4]).decode()} in one query" for prompt in random_prompts(20, seed=1)]
    with serving(target, drafts, access, storage=storage) as rig:
        send(rig, "ann", random_prompts(36))
        send(rig, "bob", questions, speculation={"domain": "sql"}, temperature=0.5, seed=0)
        send(rig, "leaver", random_prompts(2, seed=2))
        wait_until(lambda: SqliteLog(storage).lag() == 58 == len(list(root.rglob("features/*.safetensors"))))
        purge(deployment, "leaver")
        with supervising(storage, training):
            for lineage in ("model/sql", "model", "eagle"):
                train(registry, lineage)
        registry.update(lambda state: state.cancel_job(state.request_job("manual").id))
        wait_until(lambda: "base" not in (now := rig.replica("target")["draft_versions"]).values() and len(now) == 3)
        send(rig, "ann", random_prompts(12, seed=3))  # with no trainer running, these stay in the log
        rig.client.api_key = "key-of-bob"  # a domain routes only the tenants whose prompts it has learned
        replies = probe(rig)
    (root / "expected.json").write_text(json.dumps({"inventory": take_inventory(storage), "replies": replies}))


def pack(root, archive):
    def anonymise(entry):
        return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)

    for file in filter(Path.is_file, root.rglob("*")):
        # The deployment's record names its state folder, which is a temporary one. No other path may be stored.
        content = file.read_bytes().replace(f"{root.resolve()}/state:".encode(), b"")
        assert not any(str(path).encode() in content for path in (root, Path.cwd())), f"{file} holds a path"
    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(root.iterdir()):
            tar.add(path, path.name, filter=anonymise)


if __name__ == "__main__":
    assert Path(outrider.__file__).is_relative_to(Path.cwd()), "PYTHONPATH must name the release's packages"
    with tempfile.TemporaryDirectory() as folder:
        write_models(Path(folder))
        write_state(Path(folder))
        pack(Path(folder), sys.argv[1])
