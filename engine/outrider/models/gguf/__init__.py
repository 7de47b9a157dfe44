"""Finds a GGUF model on the hub, and reads its tensors."""
