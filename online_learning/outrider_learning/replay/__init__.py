"""Replays logged replies through the engine, on a clock that follows the measured cost curves."""
