"""The routes that OpenAI specifies."""
