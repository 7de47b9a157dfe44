"""`outrider doctor`. Every command of the CLI imports this file, so it stays light."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from outrider.config import EngineConfig
from outrider.errors import StartupError
from outrider_cluster.cli.server_options import AsJson
from outrider_cluster.config.loading import load_settings
from outrider_services.tools.errors import CommandError, exiting_on_error

_ENGINE_OPTIONS = {"device", "dtype", "threads", "max_model_len", "kv_cache_gb"}
_AsInServe = Annotated[str | None, typer.Option(help="As for serve.", metavar="VALUE")]


def doctor(
    target: Annotated[str | None, typer.Option(metavar="MODEL", help="By default, that of serve.")] = None,
    draft: Annotated[
        list[str] | None, typer.Option(metavar="DRAFT", help="A model, a head, self, lookahead or lookup. Repeatable.")
    ] = None,
    workload: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Any workload file. By default, built-in prompts.")
    ] = None,
    skip: Annotated[int, typer.Option(metavar="N", min=0, help="Leave out the first N rows.")] = 0,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="Use only N rows.")] = 8,
    max_tokens: Annotated[int, typer.Option(metavar="N", min=4, help="The longest reply.")] = 64,
    temperature: Annotated[
        float, typer.Option(metavar="T", min=0, max=2, help="0 is greedy. Nothing else shapes sampling.")
    ] = 0.0,
    device: _AsInServe = None,
    dtype: _AsInServe = None,
    threads: _AsInServe = None,
    max_model_len: _AsInServe = None,
    kv_cache_gb: _AsInServe = None,
    as_json: AsJson = False,
) -> None:
    """Check drafts against a target on your prompts, predict what each would gain, and rank them."""
    from rich.console import Console

    from outrider_services.tools.admin_client.display import print_json
    from outrider_services.tools.bench.workload import read_workload
    from outrider_services.tools.terminal import progress_bar

    flags = {"target": target, "draft": draft, "device": device, "dtype": dtype, "threads": threads}
    flags |= {"max_model_len": max_model_len, "kv_cache_gb": kv_cache_gb}
    console = Console(stderr=True, markup=False, highlight=False)
    with exiting_on_error(status=2), progress_bar(console) as progress:
        rows = read_workload(workload, skip, limit, is_timed=False)
        try:
            settings = load_settings({name: value for name, value in flags.items() if value not in (None, [])})
            from outrider.models.hub import fetch_model
            from outrider_cluster.config.resolved import with_own_draft
            from outrider_services.tools.doctor import report
            from outrider_services.tools.doctor.examination import Examiner

            settings = with_own_draft(settings, fetch_model(settings.target))
            config = EngineConfig(**settings.model_dump(include=_ENGINE_OPTIONS))
            examiner = Examiner(settings.target, rows, max_tokens, temperature, config)
        except StartupError as error:
            raise CommandError(str(error)) from None
        findings, task = [], progress.add_task("")
        for name in settings.drafts or ["lookup"]:
            progress.reset(task, total=len(rows), description=name)
            if not console.is_terminal:
                console.print(f"Running {len(rows)} prompts with {name}", soft_wrap=True)
            findings.append(examiner.examine(name, lambda: progress.advance(task)))
    ranked = report.rank(findings)
    print_json({"drafts": list(map(asdict, ranked))}) if as_json else report.print_report(ranked, temperature)
    raise typer.Exit(int(any(map(report.has_failed, ranked))))
