"""Runs a model that has no family here through transformers' own modules, on our attention and matrix products."""
