"""A whole learning run: check, measure, put the server back as it was, report."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from rich.console import Console

from outrider_services.tools.admin_client.client import AdminClient
from outrider_services.tools.bench.arms import Arm
from outrider_services.tools.bench.endpoint import Endpoint, connect, open_client
from outrider_services.tools.bench.learning.experiment import LearningExperiment
from outrider_services.tools.bench.learning.presentation import print_tables
from outrider_services.tools.bench.learning.results import LearningResults
from outrider_services.tools.bench.learning.stages import read_stages
from outrider_services.tools.bench.outputs import check_outputs, explaining_write_errors, write_gain_plot
from outrider_services.tools.bench.plan import make_plan
from outrider_services.tools.bench.report import describe_client
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.errors import CommandError

FORMAT_VERSION = 2


def run_learning_benchmark(
    arm: Arm,
    admin_key: str | None,
    settings: Settings,
    files: Sequence[Path],
    after: Sequence[str],
    json_file: Path | None,
    plot_file: Path | None,
    *,
    costs: bool,
) -> int:
    """Returns the exit status. With `costs`, it also times requests beside the first job and beside a swap."""
    stages = read_stages(files, after, settings, costs=costs)
    if "," in f"{settings.rate}{settings.duration}":
        raise CommandError("with --learn, --rate and --duration take one number each")
    make_plan(Settings(rate=settings.rate or "1", duration=settings.duration), 1)  # only to check them
    for path in files:
        check_outputs(json_file, plot_file, path)
    admin = AdminClient(arm.url, admin_key)
    drafts = admin.get("drafts")
    if len(drafts["versions"]) > 1 or drafts["pinned"] or admin.get("gain")["history"]:
        raise CommandError("this server has learned already, or is pinned; start it on a new --state-dir")

    console, results = Console(stderr=True, markup=False, emoji=False, highlight=False), LearningResults()
    try:
        endpoint = asyncio.run(_connect(arm, settings, stages[0].steps[0][0].is_chat))
        LearningExperiment(endpoint, admin, console, results).run(stages, measures_costs=costs)
        status = int(len(results.gains) < len(results.jobs))
    except KeyboardInterrupt:
        status = 130
    finally:
        with suppress(CommandError):
            admin.post("learning", paused=False)
            admin.post("drafts", "unpin")
        if results.jobs:
            _write(results, settings, json_file, plot_file)
            print_tables(results)
    return status


async def _connect(arm: Arm, settings: Settings, is_chat: bool) -> Endpoint:
    async with open_client(settings.timeout) as client:
        return await connect(client, arm, settings, is_chat)


def _write(results: LearningResults, settings: Settings, json_file: Path | None, plot_file: Path | None) -> None:
    header = {"format_version": FORMAT_VERSION, "settings": asdict(settings), "client": describe_client()}
    with explaining_write_errors():
        if json_file:
            json_file.write_text(json.dumps(header | asdict(results), indent=1, default=str) + "\n")
    if plot_file and results.gains:
        write_gain_plot(results.gains, plot_file, list(results.stages.items()))
