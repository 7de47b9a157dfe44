"""Structured output. llguidance is imported at the first grammar, so the rest of the engine runs without it."""
