"""`outrider bench`: paired measurements of OpenAI-compatible servers."""
