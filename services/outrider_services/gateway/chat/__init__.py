"""Chat for every API: a conversation becomes a prompt and a grammar, and the model's text becomes events."""
