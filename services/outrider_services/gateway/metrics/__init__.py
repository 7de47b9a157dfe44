"""Prometheus metrics. A gateway answers for the whole cluster, and a node's metrics port for that node."""
