"""The autoscaling policy. Serve's own counts calls, and a step's one call says nothing about load."""

from typing import Any

# What one replica should carry. Serve averages each signal over half a minute.
_PER_REPLICA = {"queued_tokens": 2048, "cache_use": 0.7, "busy": 0.6}


def follow_load(context: Any) -> tuple[float, dict[str, Any]]:
    """Enough replicas for the signal that asks for most. Serve adds its bounds and delays."""
    readings = context.aggregated_metrics or {}
    needs = [sum(readings[signal].values()) / share for signal, share in _PER_REPLICA.items() if readings.get(signal)]
    return max(needs, default=context.target_num_replicas), {}
