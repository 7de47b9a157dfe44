"""Readers of quantized safetensors checkpoints, one for each layout."""
