"""Online learning: the query log, the trainer, and the registry of drafts. Nothing here is public."""
