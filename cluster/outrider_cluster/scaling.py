"""The autoscaling policy. Serve's default counts calls, which says nothing about load when a step is one call."""

from typing import Any

# The target value of each signal for one replica. Serve averages each signal over half a minute.
_PER_REPLICA = {"queued_tokens": 2048, "cache_use": 0.7, "busy": 0.6}


def follow_load(context: Any) -> tuple[float, dict[str, Any]]:
    """Returns the number of replicas that the highest signal needs. Serve applies its bounds and delays."""
    readings = context.aggregated_metrics or {}
    needs = [
        sum(readings[signal].values()) / capacity for signal, capacity in _PER_REPLICA.items() if readings.get(signal)
    ]
    return max(needs, default=context.target_num_replicas), {}
