"""Metrics' values from the `learning` part of /admin/status.

None of them names a domain: a tenant chose that name, and /metrics needs no key.
"""

from collections.abc import Mapping
from typing import Any

from outrider.names import join_lineage, split_lineage

_BASELINES = ("plain", "base", "base_draft")


def loss(learning: Mapping[str, Any]) -> dict[str, float]:
    return {drafter: job["final_loss"] for drafter, job in _last_job(learning).items()}


def gate_acceptance(learning: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    return {
        drafter: {"candidate": job["held_out"]["acceptance"], "parent": job["held_out"]["parent_acceptance"]}
        for drafter, job in _last_job(learning).items()
    }


def gate_speed(learning: Mapping[str, Any]) -> dict[str, float | None]:
    return {drafter: job["held_out"]["speed"] for drafter, job in _last_job(learning).items()}


def gate_speed_interval(learning: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    return {drafter: _bounds(job["held_out"]["speed_interval"]) for drafter, job in _last_job(learning).items()}


def gain(learning: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    return {
        domain: {baseline: figures[f"over_{baseline}"] for baseline in _BASELINES}
        for domain, figures in _current_figures(learning).items()
    }


def gain_interval(learning: Mapping[str, Any]) -> dict[str, dict[str, dict[str, float]]]:
    return {
        domain: {baseline: _bounds(figures["intervals"].get(f"over_{baseline}")) for baseline in _BASELINES}
        for domain, figures in _current_figures(learning).items()
    }


def _last_job(learning: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Returns the last job that the gate scored, if there is one, by its drafter."""
    return {split_lineage(job["lineage"])[0]: job} if (job := learning.get("last_job")) else {}


def _current_figures(learning: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    """Returns the figures of `all` traffic, and of each domain that has its own draft by that draft's version."""
    if not (last := learning.get("gain")) or not last["current"]:
        return {}
    return {"all": last} | {
        version: figures
        for domain, figures in last["domains"].items()
        if domain and (version := last["versions"].get(join_lineage(last["drafter"], domain)))
    }


def _bounds(interval: tuple[float, float] | None) -> dict[str, float]:
    return dict(zip(("low", "high"), interval or (), strict=False))
