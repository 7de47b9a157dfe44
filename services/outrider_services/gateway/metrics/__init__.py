"""Prometheus metrics. Any gateway answers for the whole cluster."""
