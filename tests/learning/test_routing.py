"""What a job writes into its candidate's config about the prompts that it is for."""

import json
import shutil
from dataclasses import replace

import numpy as np
import torch

from outrider.models.checkpoint import Checkpoint
from outrider.speculative.versions.domains import read_routing
from outrider.speculative.versions.familiarity import is_familiar, read_kinds
from outrider_learning.tasks import TrainingTask
from outrider_learning.training import routing
from outrider_learning.training.distill import Student
from outrider_learning.training.routing import write_routing
from tests.engine.speculative.prompt_kinds import CHAT, SQL, SUMS, prompts_like
from tests.learning.rig import payloads, random_record, record_of, version_of

TRACE = random_record(reply=1).trace


def task_of(parent=None, lineage="model", **kind_by_tenant):
    records = [
        record_of(replace(TRACE, tokens=np.array([*prompt, 0], np.int32)), tenant=tenant)
        for tenant, kind in kind_by_tenant.items()
        for prompt in prompts_like(kind, 30)
    ]
    return TrainingTask("job", "v2", parent, payloads(records), [], 0.0, lineage)


def familiar(folder):
    return {
        tenant: [kind for kind in (SQL, SUMS, CHAT) if is_familiar(prompts_like(kind, 1, seed=1)[0], kinds)]
        for tenant, kinds in read_kinds(folder).items()
    }


def test_a_candidate_keeps_its_parents_kinds_and_each_tenant_has_its_own(target, tmp_path):
    parent, candidate = shutil.copytree(target, tmp_path / "parent"), tmp_path
    write_routing(parent, task_of(ann=SQL, bob=SUMS))
    assert familiar(parent) == {"ann": [SQL], "bob": [SUMS]}

    Student(Checkpoint(parent), torch.device("cpu")).save(candidate)
    write_routing(candidate, task_of(version_of("v1"), ann=SUMS, eve=CHAT))
    assert familiar(candidate) == {"ann": [SQL, SUMS], "bob": [SUMS], "eve": [CHAT]}


def test_nothing_is_inherited_from_a_base_or_by_a_domain(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 7}))
    write_routing(tmp_path, task_of(ann=SQL))
    write_routing(tmp_path, task_of(bob=SUMS))
    assert familiar(tmp_path) == {"bob": [SUMS]}

    write_routing(tmp_path, task_of(version_of("v1"), "model/sql", ann=SQL))
    assert (familiar(tmp_path), list(read_routing(tmp_path, []))) == ({}, ["ann"])
    assert json.loads((tmp_path / "config.json").read_text())["vocab_size"] == 7


def test_the_largest_tenants_kinds_are_left_out_once_the_config_is_full(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    write_routing(tmp_path, task_of(ann=SQL))
    monkeypatch.setattr(routing, "MAX_PAIRS", 1 + len(read_kinds(tmp_path)["ann"][0].weights))
    write_routing(tmp_path, task_of(version_of("v1"), ann=SUMS, bob=SQL))
    assert familiar(tmp_path) == {"bob": [SQL]}
