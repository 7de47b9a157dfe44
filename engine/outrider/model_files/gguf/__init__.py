"""Reads a GGUF file's header as the config, tokenizer and tensor names that a transformers folder would have."""
