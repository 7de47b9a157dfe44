"""A learning run's tables."""

from typing import Any

from outrider_services.tools.admin_client.display import (
    GAIN_HEADERS,
    GAIN_NOTE,
    describe_training,
    gain_cells,
    name_drafts,
)
from outrider_services.tools.bench.learning.results import Interference, LearningResults
from outrider_services.tools.bench.tables import format_milliseconds, format_ratio, short_number
from outrider_services.tools.terminal import print_table


def print_tables(results: LearningResults) -> None:
    if results.gains:
        rows = [[gain["workload"], gain["requests"], name_drafts(gain), *gain_cells(gain)] for gain in results.gains]
        print_table(["Workload", "Requests", "Draft", *GAIN_HEADERS], rows, "Gain")
        print(f"\n{GAIN_NOTE}")
    print_table(["Requests", "Result", "Tokens", "Tokens/s", "Gate"], map(_job_row, results.jobs), "\nJobs")
    if results.training:
        print(f"\n{describe_training(results.training)}")
    if results.interference:
        _print_interference(results.interference)
    if swap := results.swap:
        print(
            f"\nA stream's steps: median {swap.median_step_s * 1000:.0f} ms, "
            f"longest {swap.longest_step_s * 1000:.0f} ms with a swap "
            f"and {swap.longest_step_without_swap_s * 1000:.0f} ms without"
        )


def _job_row(job: dict[str, Any]) -> list[object]:
    work = job["tokens"], short_number(job["tokens_per_s"])
    return [job["requests"], job["state"], *work, job["reason"]]


def _print_interference(load: Interference) -> None:
    print_table(
        ["Learning", "Requests", "Decode tok/s", "First token p50/p99 ms", "Decode before the swap, 95% interval"],
        [
            [
                name,
                figures.requests,
                short_number(figures.decode_tokens_per_s),
                format_milliseconds(figures.first_token_s),
                ratio,
            ]
            for name, figures, ratio in (
                ("paused", load.paused, None),
                ("running", load.training, format_ratio(load.decode_ratio)),
            )
        ],
        f"\nThe first job, under {load.rate:.2g} requests a second",
    )
