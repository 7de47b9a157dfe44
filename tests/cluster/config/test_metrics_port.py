import pytest

from outrider.errors import StartupError
from outrider_cluster.config.metrics_port import read_metrics_port


def test_there_is_no_port_unless_the_node_names_one(monkeypatch):
    monkeypatch.delenv("OUTRIDER_METRICS_PORT", raising=False)
    assert read_metrics_port() is None
    monkeypatch.setenv("OUTRIDER_METRICS_PORT", "tcp://10.0.0.1:8001")  # from a Service named outrider-metrics
    assert read_metrics_port() is None
    monkeypatch.setenv("OUTRIDER_METRICS_PORT", "8001")
    assert read_metrics_port() == 8001


@pytest.mark.parametrize("value", ["", "0", "65536", "-1", ":8001", "9" * 5000])
def test_a_bad_port_is_refused_in_one_line(monkeypatch, value):
    monkeypatch.setenv("OUTRIDER_METRICS_PORT", value)
    with pytest.raises(StartupError, match=r"^OUTRIDER_METRICS_PORT must be a port from 1 to 65535, not .{2,200}$"):
        read_metrics_port()
