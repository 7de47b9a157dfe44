"""The training worker: it distils a draft model or a head, scores it on held-out requests, and gates it."""
