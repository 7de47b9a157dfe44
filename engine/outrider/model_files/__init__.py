"""Finds, checks and reads the files of a model's folder, without importing torch or transformers."""
