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
from outrider_services.tools.bench.endpoint import connect, open_client
from outrider_services.tools.bench.learning.experiment import LearningExperiment
from outrider_services.tools.bench.learning.presentation import draw, print_tables
from outrider_services.tools.bench.learning.results import LearningResults
from outrider_services.tools.bench.learning.stages import Stage, read_stages
from outrider_services.tools.bench.outputs import check_outputs, explaining_write_errors
from outrider_services.tools.bench.plan import make_plan
from outrider_services.tools.bench.report import describe_client
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.errors import CommandError

FORMAT_VERSION = 1


def run_learning_benchmark(
    arm: Arm,
    admin_key: str | None,
    settings: Settings,
    files: Sequence[Path],
    after: Sequence[str],
    json_file: Path | None,
    plot_file: Path | None,
) -> int:
    """Returns the exit status."""
    stages = read_stages(files, after, settings)
    if "," in f"{settings.rate}{settings.duration}":
        raise CommandError("with --learn, --rate and --duration take one number each")
    make_plan(Settings(rate=settings.rate or "1", duration=settings.duration), 1)  # only to check them
    for path in files:
        check_outputs(json_file, plot_file, path)
    admin = AdminClient(arm.url, admin_key)
    drafts = admin.get("drafts")
    if len(drafts["versions"]) > 1 or drafts["pinned"]:
        raise CommandError("this server has learned already, or is pinned; start it on a new --state-dir")

    console, results, status = Console(stderr=True, markup=False, highlight=False), LearningResults(), 0
    try:
        asyncio.run(_measure(arm, admin, settings, stages, console, results))
    except KeyboardInterrupt:
        status = 130
    finally:
        with suppress(CommandError):
            admin.post("learning", paused=False)
            admin.post("drafts", "unpin")
        if results.points:
            _write(results, settings, json_file, plot_file)
            print_tables(results)
    return status


async def _measure(
    arm: Arm,
    admin: AdminClient,
    settings: Settings,
    stages: Sequence[Stage],
    console: Console,
    results: LearningResults,
) -> None:
    async with open_client(settings.timeout) as client:
        endpoint = await connect(client, arm, settings, stages[0].held_out[0].is_chat)
        await LearningExperiment(client, endpoint, admin, console, results).run(stages)


def _write(results: LearningResults, settings: Settings, json_file: Path | None, plot_file: Path | None) -> None:
    header = {"format_version": FORMAT_VERSION, "settings": asdict(settings), "client": describe_client()}
    with explaining_write_errors():
        if json_file:
            json_file.write_text(json.dumps(header | asdict(results), indent=1, default=str) + "\n")
        if plot_file:
            draw(results, plot_file)
