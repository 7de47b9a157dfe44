"""The ways in which models write tool calls: one class each, with its prompt, its grammar and its parsing."""
