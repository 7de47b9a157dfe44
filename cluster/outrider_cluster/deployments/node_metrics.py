"""A replica's place on its node's metrics port."""

from outrider_cluster.config.metrics_port import read_metrics_port
from outrider_cluster.config.settings import Settings
from outrider_cluster.deployments import replica
from outrider_services.gateway.node_metrics import NodeMetrics


def create_node_metrics(settings: Settings) -> NodeMetrics:
    """Call it before the model loads, so that a bad port is refused at once."""
    host, model = replica.node_address(), settings.model_names[0]
    return NodeMetrics(host, read_metrics_port(), model, vllm_metrics=settings.vllm_metrics)
