"""Runs forward passes: one model on one back end, across ranks if need be, with a KV cache sized to fit."""
