"""The one way from a request to the targets and back. Each HTTP API is a codec over it."""
