from types import SimpleNamespace

import pytest

from outrider_cluster.scaling import follow_load


@pytest.mark.parametrize(
    ("readings", "expected"),
    [
        ({"queued_tokens": {"a": 8192, "b": 0}, "cache_use": {"a": 0.7, "b": 0.7}}, 4),
        ({"queued_tokens": {"a": 0, "b": 0}, "cache_use": {"a": 0.9, "b": 0.85}}, 2.5),
        ({"busy": {"a": 0.2, "b": 0.1}}, 0.5),
        (None, 3),
    ],
)
def test_the_highest_load_signal_wins_and_no_signal_changes_nothing(readings, expected):
    context = SimpleNamespace(aggregated_metrics=readings, target_num_replicas=3)
    assert follow_load(context)[0] == pytest.approx(expected)
