"""The OpenAI API, as a codec over the generation service: bodies become requests, and events become JSON."""
