"""Decides how much to speculate: goodput is expected emitted tokens over predicted step time. No tensors."""
