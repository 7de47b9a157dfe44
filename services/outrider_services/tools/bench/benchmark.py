"""A whole run: check, warm up, measure, report."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console

from outrider_services.tools.bench.arms import Arm
from outrider_services.tools.bench.endpoint import connect, open_client
from outrider_services.tools.bench.figures import summarise
from outrider_services.tools.bench.outputs import check_outputs, write_outputs
from outrider_services.tools.bench.plan import PlannedRound, make_plan
from outrider_services.tools.bench.report import BenchReport
from outrider_services.tools.bench.runner import LoadRunner
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.bench.tables import tables
from outrider_services.tools.bench.workload import MAX_ROWS, Row, read_workload
from outrider_services.tools.errors import CommandError
from outrider_services.tools.terminal import progress_bar

_ERRORS_SHOWN = 5
_LEAST_ROWS_READ = 1000  # so that a bad line of a small file is found whatever the load


def run_benchmark(arms: Sequence[Arm], settings: Settings, json_file: Path | None, plot_file: Path | None) -> int:
    """Returns the exit status."""
    names = [arm.name for arm in arms]
    report = BenchReport(settings, settings.baseline or names[0])
    if report.baseline not in names:
        raise CommandError(f"--baseline {report.baseline} is not one of the arms: {', '.join(names)}")
    if not math.isfinite(settings.temperature + settings.timeout + settings.pause):
        raise CommandError("--temperature, --timeout and --pause must be finite")
    rows = read_workload(settings.workload, settings.skip, settings.limit or _count_rows_to_read(settings))
    plan = make_plan(settings, len(rows))
    check_outputs(json_file, plot_file, settings.workload)

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    try:
        asyncio.run(_measure(arms, rows, plan, report, console))
    except KeyboardInterrupt:
        report.interrupted = True
        console.print(f"Interrupted after {len(report.rounds)} of {len(plan)} rounds.")
    errors = _errors(report)
    if report.rounds:
        report.results = summarise(report.rounds, names)
        try:
            for table in tables(report):
                Console().print(table, "")
        finally:
            # A closed pipe must not cost the run its files.
            _warn(report, console, list(_cache_warnings(report)))
            write_outputs(report, json_file, plot_file)
    for message in errors:
        console.print(f"error: {message}", style="red", soft_wrap=True)
    return 130 if report.interrupted else int(bool(errors))


def _count_rows_to_read(settings: Settings) -> int:
    """Without --limit the plan does not depend on the number of rows, so it can be made before they are read."""
    num_requests = sum(len(planned.requests) for planned in make_plan(settings, 1))
    return min(max(num_requests, _LEAST_ROWS_READ), MAX_ROWS)


async def _measure(
    arms: Sequence[Arm], rows: Sequence[Row], plan: Sequence[PlannedRound], report: BenchReport, console: Console
) -> None:
    num_requests = sum(len(planned.requests) for planned in plan)
    async with open_client(report.settings.timeout) as client:
        with progress_bar(console) as progress:
            task = progress.add_task("Warming up", total=len(arms))
            for arm in arms:
                report.endpoints.append(await connect(client, arm, report.settings, rows[0].is_chat))
                progress.advance(task)
        _warn(report, console, [warning for endpoint in report.endpoints for warning in endpoint.warnings()])
        if num_requests > len(rows):
            _warn(report, console, [f"rows repeat: each arm gets {num_requests} requests from {len(rows)} rows"])

        with progress_bar(console) as progress:
            task = progress.add_task("", total=num_requests * len(arms))
            runner = LoadRunner(client, report.endpoints, rows, on_sample=lambda: progress.advance(task))
            start, cpu_start = time.perf_counter(), time.process_time()
            for index, planned in enumerate(plan):
                stage = f"Round {index + 1} of {len(plan)}, {planned.loads[0].label if planned.clients else 'Poisson'}"
                progress.update(task, description=stage)
                if not console.is_terminal:
                    console.print(stage)
                report.rounds.append(await runner.run_round(index, planned))
                report.client_cores_used = (time.process_time() - cpu_start) / (time.perf_counter() - start)


def _warn(report: BenchReport, console: Console, warnings: Sequence[str]) -> None:
    report.warnings += warnings
    for warning in warnings:
        console.print(f"warning: {warning}", style="yellow", soft_wrap=True)


def _cache_warnings(report: BenchReport) -> Iterator[str]:
    for arm in report.arms:
        # Requests of one turn may share a prefix, but one of them must have found the cache cold.
        turns = [finished.turns[arm] for finished in report.rounds]
        if any(all(sample.reply and sample.reply.cached_tokens for sample in turn) for turn in turns):
            yield f"arm {arm}: the server reused prompt tokens from outside the round, so caches were not kept apart"


def _errors(report: BenchReport) -> list[str]:
    counts: Counter[tuple[str, str]] = Counter()
    first_lines: dict[tuple[str, str], int] = {}
    for finished in report.rounds:
        for arm, turn in finished.turns.items():
            for sample in turn:
                if sample.error is not None:
                    counts[arm, sample.error] += 1
                    first_lines.setdefault((arm, sample.error), sample.row.line)
    messages = [
        f"arm {arm}: {count} failed, first on line {first_lines[arm, error]} of the workload: {error}"
        for (arm, error), count in counts.most_common(_ERRORS_SHOWN)
    ]
    others = len(counts) - len(messages)
    return [*messages, f"and {others} other messages, which --json records"] if others else messages
