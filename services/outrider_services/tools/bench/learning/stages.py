"""The workloads that a server learns in turn, each cut into the requests before each job."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider_services.tools.bench.plan import parse_numbers
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.bench.workload import Row, read_workload
from outrider_services.tools.errors import CommandError

_DEFAULT_STEPS = "64,200,500"
_SPARE_ROWS = 4000  # for the load under which the first job runs


@dataclass(frozen=True)
class Stage:
    name: str
    steps: list[list[Row]]  # the requests to log, with a job after each list
    spare: list[Row]  # further requests, or the same ones if the file has no more


def read_stages(files: Sequence[Path], after: Sequence[str], settings: Settings, *, costs: bool) -> list[Stage]:
    if len(after) not in (0, 1, len(files)):
        raise CommandError("give --after once, or once for each --learn")
    if len({path.stem for path in files}) < len(files):
        raise CommandError("two files of --learn have the same name")
    stages, seen = [], set[str]()
    for index, path in enumerate(files):
        counts = parse_numbers(after[index % len(after)] if after else _DEFAULT_STEPS, int, "--after")
        if counts != sorted(set(counts)):
            raise CommandError("--after takes totals that grow, such as 64,200,500")
        wanted = counts[-1] + (_SPARE_ROWS if costs and not index else 0)
        rows = read_workload(path, settings.skip, wanted, is_wanted=lambda row: row.may_store and _is_new(row, seen))
        if len(rows) < counts[-1]:
            raise CommandError(f"{path} has {len(rows)} different prompts, too few to send {counts[-1]}")
        steps = [rows[start:end] for start, end in zip([0, *counts], counts, strict=False)]
        stages.append(Stage(path.stem, steps, rows[counts[-1] :] or rows))
    return stages


def _is_new(row: Row, seen: set[str]) -> bool:
    prompt = json.dumps(row.fields.get("messages") or row.fields["prompt"], sort_keys=True)
    is_new = prompt not in seen
    seen.add(prompt)
    return is_new
