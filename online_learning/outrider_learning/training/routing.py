"""Writes into a candidate's config which prompts it is for, so that both are swapped, rolled back and purged as one."""

import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from outrider.model_files.json_files import read_json
from outrider.names import split_lineage
from outrider.speculative.versions.domains import CONFIG_KEY, learn_routing
from outrider.speculative.versions.familiarity import describe_kinds, learn_kinds, read_kinds
from outrider_learning.log.record import decode
from outrider_learning.registry.checkpoints import CONFIG_FILE
from outrider_learning.tasks import TrainingTask

MAX_PAIRS = 100_000  # of all tenants' kinds, so that the config stays far below the size that can be read


def write_routing(folder: Path, task: TrainingTask) -> None:
    """The candidate in `folder` must have been saved with its parent's config, whose routing this replaces."""
    if split_lineage(task.lineage)[1]:
        routing = learn_routing(_read_prompts(task.records), _read_prompts(task.outsiders))
    else:
        routing = _extend_kinds(folder, task)
    config = read_json(folder / CONFIG_FILE) | {CONFIG_KEY: routing}
    (folder / CONFIG_FILE).write_text(json.dumps(config))


def _extend_kinds(folder: Path, task: TrainingTask) -> dict[str, Any]:
    """The parent's kinds are kept, because the job's sample of old records may have none of a rare kind."""
    by_tenant = read_kinds(folder) if task.parent else {}  # no purge would reach what a base's config holds
    for tenant, prompts in _read_prompts(task.records).items():
        if (kinds := learn_kinds(prompts, by_tenant.get(tenant))) is not None:
            by_tenant[tenant] = kinds
    sizes = {tenant: 1 + sum(len(kind.weights) for kind in kinds) for tenant, kinds in by_tenant.items()}
    smallest_first = sorted(sizes, key=sizes.__getitem__)
    totals = zip(smallest_first, accumulate(map(sizes.__getitem__, smallest_first)), strict=True)
    return describe_kinds({tenant: by_tenant[tenant] for tenant, total in totals if total <= MAX_PAIRS})


def _read_prompts(payloads: Sequence[bytes]) -> dict[str, list[list[int]]]:
    by_tenant: dict[str, list[list[int]]] = {}
    for record in map(decode, payloads):
        prompt = record.trace.tokens[: record.trace.num_prompt_tokens]
        by_tenant.setdefault(record.tenant, []).append(prompt.tolist())
    return by_tenant
