"""Drafts and jobs, for a terminal."""

import json
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import typer
from rich.console import Console

from outrider_services.tools.admin_client.client import AdminClient, Unreachable
from outrider_services.tools.terminal import print_table, progress_bar

_POLL_S = 1
_UNREACHABLE_TIMEOUT_S = 60  # for a server or a registry that does not answer


def print_json(content: Any) -> None:
    typer.echo(json.dumps(content, indent=1))  # it flushes, so a closed pipe fails while Typer can still handle it


def print_drafts(drafts: dict[str, Any]) -> None:
    def row(version: dict[str, Any]) -> list[object]:
        name, state = version["version"], version["state"].replace("_", " ")
        lineage = drafts["lineages"].get(version["lineage"], {})
        if name == lineage.get("active"):
            state = "pinned" if lineage["pinned"] else "active"
        elif not version["stored"] and state != "purged":
            state += ", pruned"
        scores = _format_scores(version.get("held_out")), _format_scores(version.get("live"))
        origin = _format_time(version.get("created")), version.get("parent")
        return [name, state, version["lineage"], *origin, *scores, version.get("reason")]

    headers = ["Version", "State", "Drafter", "Made", "Parent", "Held out", "Live", "Reason"]
    print_table(headers, map(row, drafts["versions"]))


def print_jobs(jobs: Sequence[dict[str, Any]]) -> None:
    def row(job: dict[str, Any]) -> list[object]:
        state = f"{job['phase']} {job['progress']:.0%}" if job["phase"] else job["state"]
        speed = job["tokens_per_s"] and round(job["tokens_per_s"])
        origin = job["lineage"], job["trigger"], _format_time(job["created"])
        return [job["id"], state, *origin, job["version"], speed, job["reason"]]

    print_table(["Job", "State", "Drafter", "Trigger", "Made", "Version", "Tokens/s", "Result"], map(row, jobs))


def follow_job(admin: AdminClient, job: dict[str, Any]) -> dict[str, Any]:
    """Returns the job once it has ended. Progress is a bar on a terminal, and a line for each stage elsewhere."""
    console, shown, last_answer = Console(stderr=True, markup=False, highlight=False), None, time.monotonic()
    with progress_bar(console) as progress:
        task = progress.add_task("")
        while job["state"] in ("queued", "running"):
            try:
                job, stage = admin.get("jobs", job["id"]), _stage(job, admin.replicas("trainer"))
                last_answer = time.monotonic()
            except Unreachable as error:
                if time.monotonic() > last_answer + _UNREACHABLE_TIMEOUT_S:
                    raise
                stage = str(error)
            progress.update(task, description=stage, completed=100 * job["progress"])
            if stage != shown and not console.is_terminal:
                console.print(shown := stage, soft_wrap=True)
            time.sleep(_POLL_S)
    return job


def _stage(job: dict[str, Any], trainers: Sequence[dict[str, Any]]) -> str:
    stage = str(job["phase"] or job["state"]).capitalize()
    if not trainers:
        return f"{stage}; waiting for a trainer"
    if trainers[0].get("activity") == "starved":
        return f"{stage}; waiting for idle time (see --train-share)"
    if trainers[0].get("activity") == "paused":
        return f"{stage}; learning is paused (see outrider train --resume)"
    return f"{stage}; {trainers[0]['error']}" if trainers[0].get("error") else stage


def _format_scores(comparison: dict[str, Any] | None) -> str | None:
    return f"{comparison['acceptance']:.3f} vs {comparison['parent_acceptance']:.3f}" if comparison else None


def _format_time(seconds: float | None) -> str | None:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}" if seconds else None
