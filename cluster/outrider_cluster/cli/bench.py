"""The options of `outrider bench`. Every command of the CLI imports this file, so it stays light."""

from pathlib import Path
from typing import Annotated, Any

import typer

from outrider_cluster.config.addresses import DEFAULT_URL
from outrider_services.tools.bench.settings import Settings
from outrider_services.tools.errors import CommandError, exiting_on_error


def _option(panel: str, metavar: str | None, text: str, *names: str, **extra: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel, **extra)


def bench(
    url: Annotated[
        str, _option("Arms", "URL", "The server, with or without /v1.", "--url", envvar="OUTRIDER_URL")
    ] = DEFAULT_URL,
    model: Annotated[str | None, _option("Arms", "NAME", "Its model. By default, the first that it lists.")] = None,
    api_key: Annotated[
        str | None, _option("Arms", "KEY", "Its API key. No other server gets it.", envvar="OUTRIDER_API_KEY")
    ] = None,
    speculation: Annotated[
        str | None, _option("Arms", "LIST", "One arm for each setting, such as off,4,base,auto, or a JSON object.")
    ] = None,
    arm: Annotated[
        list[str] | None,
        _option("Arms", "SPEC", "An arm: NAME, then any of ,url=URL ,model=NAME ,key=KEY ,body=JSON. Repeatable."),
    ] = None,
    baseline: Annotated[
        str | None, _option("Arms", "NAME", "The arm that speed-ups refer to. By default, the first.")
    ] = None,
    workload: Annotated[
        Path | None, _option("Requests", "FILE", "JSON, CSV, or one prompt a line. By default, 32 built-in prompts.")
    ] = None,
    skip: Annotated[int, _option("Requests", "N", "Leave out the first N rows.", min=0)] = 0,
    limit: Annotated[int | None, _option("Requests", "N", "Use only N rows.", min=1)] = None,
    max_tokens: Annotated[int, _option("Requests", "N", "The longest reply, unless a row sets its own.", min=1)] = 64,
    temperature: Annotated[float, _option("Requests", "T", "0 is greedy.", min=0)] = 0.0,
    logprobs: Annotated[
        bool, _option("Requests", None, "Ask for logprobs and compare them bit for bit.", "--logprobs")
    ] = False,
    seed: Annotated[int, _option("Requests", "N", "Seeds sampling and arrival times.", min=0)] = 0,
    timeout: Annotated[
        float, _option("Requests", "SECONDS", "Fail a request after this long a silence.", min=0.001)
    ] = 600.0,
    concurrency: Annotated[
        str | None, _option("Load", "LIST", "Closed-loop clients: 1 by default, or a sweep such as 1,2,4,8.")
    ] = None,
    per_client: Annotated[
        int | None, _option("Load", "N", "Requests a client in a round. By default 2, or 1 for a lone client.", min=1)
    ] = None,
    rate: Annotated[
        str | None, _option("Load", "LIST", "Poisson arrivals a second, or a ramp such as 0.1,0.5,0.1.")
    ] = None,
    duration: Annotated[
        str | None, _option("Load", "LIST", "Seconds at each rate, 60 by default: one number, or one for each.")
    ] = None,
    rounds: Annotated[
        str | None, _option("Load", "LIST", "Turns that each arm takes: one number, or one for each concurrency.")
    ] = None,
    pause: Annotated[
        float, _option("Load", "SECONDS", "Wait this long between turns on different servers.", min=0)
    ] = Settings.pause,
    learn: Annotated[
        list[Path] | None, _option("Learning", "FILE", "Measure learning on this workload instead. Repeatable.")
    ] = None,
    after: Annotated[
        list[str] | None, _option("Learning", "LIST", "Train after this many of its requests: 64,200,500 by default.")
    ] = None,
    costs: Annotated[
        bool, _option("Learning", None, "Also time requests beside a job and a swap, which is slow.", "--costs")
    ] = False,
    admin_key: Annotated[
        str | None, _option("Learning", "KEY", "The server's admin key.", envvar="OUTRIDER_ADMIN_KEY")
    ] = None,
    json_file: Annotated[
        Path | None, _option("Output", "FILE", "Write settings, figures and every request's sample.", "--json")
    ] = None,
    plot: Annotated[Path | None, _option("Output", "FILE", "Draw the figures as .png or .svg.")] = None,
) -> None:
    """Measure OpenAI-compatible servers, or settings of one, side by side."""
    from outrider_services.tools.bench.arms import parse_arms
    from outrider_services.tools.bench.benchmark import run_benchmark

    settings = Settings(
        workload=workload,
        skip=skip,
        limit=limit,
        max_tokens=max_tokens,
        temperature=temperature,
        logprobs=logprobs,
        seed=seed,
        timeout=timeout,
        concurrency=concurrency,
        per_client=per_client,
        rate=rate,
        duration=duration,
        rounds=rounds,
        pause=pause,
        baseline=baseline,
    )
    with exiting_on_error(status=2):
        arms = parse_arms(url, model, api_key, speculation, arm or [])
        if learn:
            from outrider_services.tools.bench.learning.benchmark import run_learning_benchmark

            if any((speculation, arm, baseline, workload, concurrency, per_client, rounds, temperature, logprobs)):
                raise CommandError("--learn sets its own arms, workload and clients, and is greedy")
            if limit:
                raise CommandError("--learn takes no --limit: the server chooses the prompts that it holds out")
            status = run_learning_benchmark(
                arms[0], admin_key, settings, learn, after or [], json_file, plot, costs=bool(costs or rate or duration)
            )
            raise typer.Exit(status)
        if after or costs:
            raise CommandError(f"{'--after' if after else '--costs'} goes with --learn")
        raise typer.Exit(run_benchmark(arms, settings, json_file, plot))
