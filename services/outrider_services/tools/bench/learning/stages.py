"""The workloads that a server learns in turn, each split into prompts to measure on and prompts to train on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from outrider_services.tools.bench.plan import parse_numbers
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.bench.workload import Row, read_workload
from outrider_services.tools.errors import CommandError

_DEFAULT_STEPS = "64,200,500"
_DEFAULT_HELD_OUT = 32
_SPARE_ROWS = 4000  # for the load under which the first job runs


@dataclass(frozen=True)
class Stage:
    name: str
    held_out: list[Row]
    steps: list[list[Row]]  # the training requests, with a job after each list
    spare: list[Row]


def read_stages(files: Sequence[Path], after: Sequence[str], settings: Settings) -> list[Stage]:
    if len(after) not in (0, 1, len(files)):
        raise CommandError("give --after once, or once for each --learn")
    if len({path.stem for path in files}) < len(files):
        raise CommandError("two files of --learn have the same name")
    stages, seen = [], set[str]()
    for index, path in enumerate(files):
        counts = parse_numbers(after[index % len(after)] if after else _DEFAULT_STEPS, int, "--after")
        if counts != sorted(set(counts)):
            raise CommandError("--after takes totals that grow, such as 64,200,500")
        size = settings.limit or _DEFAULT_HELD_OUT
        wanted = size + counts[-1] + _SPARE_ROWS
        rows = read_workload(path, settings.skip, wanted, is_wanted=lambda row: _is_new(row, seen))
        if len(rows) < size + counts[-1]:
            raise CommandError(
                f"{path} has {len(rows)} different prompts, too few to hold out {size} and send {counts[-1]}"
            )
        rest = rows[size:]
        steps = [rest[start:end] for start, end in zip([0, *counts], counts, strict=False)]
        stages.append(Stage(path.stem, rows[:size], steps, rest[counts[-1] :]))
    return stages


def _is_new(row: Row, seen: set[str]) -> bool:
    prompt = json.dumps(row.fields.get("messages") or row.fields["prompt"], sort_keys=True)
    is_new = prompt not in seen
    seen.add(prompt)
    return is_new
