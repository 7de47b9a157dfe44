"""Tests of the engine, mostly on tiny random checkpoints."""
