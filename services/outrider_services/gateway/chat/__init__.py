"""Tools, reasoning and structured output: from a chat request to a prompt and a grammar, and from text to a message."""
